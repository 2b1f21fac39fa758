package journal

import (
	"bytes"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/errs"
)

const testSegment = 16 * blockSize

// replayed is the ops that recovery found, by number.
type replayed map[uint64]string

func (r replayed) Op(number uint64, payload []byte) error { r[number] = string(payload); return nil }
func (r replayed) Commit([]byte, Position) error          { return nil }

func newFS(t *testing.T) *vfs.MemFS {
	fs := vfs.NewCrashableMem()
	require.NoError(t, fs.MkdirAll("j", 0o700))
	require.NoError(t, SyncDir(fs, ""))
	return fs
}

func open(t *testing.T, fs vfs.FS) (*Journal, replayed) {
	ops := replayed{}
	j, err := Open(Options{FS: fs, Dir: "j", ID: 7, SegmentSize: testSegment}, Position{}, Position{}, ops)
	require.NoError(t, err)
	return j, ops
}

func add(t *testing.T, j *Journal, kind Kind, payload string) (Range, Position) {
	r, end, err := j.Append(kind, UserData, []byte(payload))
	require.NoError(t, err)
	return r, end
}

func flip(t *testing.T, j *Journal, fileOffset int64) {
	f, err := j.opts.FS.OpenReadWrite(j.files.path(fileOffset-fileOffset%testSegment), vfs.WriteCategoryUnspecified)
	require.NoError(t, err)
	b := make([]byte, 1)
	_, err = f.ReadAt(b, fileOffset%testSegment)
	require.NoError(t, err)
	_, err = f.WriteAt([]byte{b[0] ^ 4}, fileOffset%testSegment)
	require.NoError(t, err)
	require.NoError(t, f.Close())
}

func TestAnyPartOfAnyRecordReadsBack(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	j, _ := open(t, newFS(t))
	records := map[Range][]byte{}
	for range 400 {
		payload := make([]byte, 1+rng.IntN(1<<rng.IntN(19)))
		for i := range payload {
			payload[i] = byte(i*7 + len(payload))
		}
		r, _ := add(t, j, Data, string(payload))
		records[r] = payload
	}
	for r, payload := range records {
		from := rng.Int64N(r.Len)
		got := make([]byte, 1+rng.Int64N(r.Len-from))
		require.NoError(t, j.ReadAt(got, r.Slice(from, 0).Addr))
		require.True(t, bytes.Equal(payload[from:][:len(got)], got))
	}
}

func TestPowerLossKeepsAPrefixThatHoldsEverySyncedOp(t *testing.T) {
	for seed := range uint64(40) {
		rng := rand.New(rand.NewPCG(seed, 0))
		fs := newFS(t)
		var written []string
		synced := 0
		for range 4 {
			j, ops := open(t, fs)
			require.GreaterOrEqual(t, len(ops), synced)
			written, synced = written[:len(ops)], len(ops)
			for i, want := range written {
				require.Equal(t, want, ops[uint64(i)])
			}
			for range rng.IntN(40) {
				written = append(written, strings.Repeat(string(rune('a'+rng.IntN(26))), 1+rng.IntN(30_000)))
				if _, end := add(t, j, Op, written[len(written)-1]); rng.IntN(15) == 0 {
					require.NoError(t, j.Sync(end))
					synced = len(written)
				}
			}
			fs = fs.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 90, RNG: rng})
		}
	}
}

func TestEveryFlippedBitIsCaught(t *testing.T) {
	j, _ := open(t, newFS(t))
	payload := strings.Repeat("x", 5000)
	start := j.Position().Byte
	r, end := add(t, j, Data, payload)
	require.NoError(t, j.SyncAll())
	got := make([]byte, r.Len)
	for fileOffset := start; fileOffset < end.Byte; fileOffset++ {
		flip(t, j, fileOffset)
		require.ErrorIs(t, j.ReadAt(got, r.Addr), errs.ErrDamaged, "byte %d", fileOffset)
		flip(t, j, fileOffset)
	}
	require.NoError(t, j.ReadAt(got, r.Addr))
}

func TestDamageBeforeTheSyncedPointIsNotATornTail(t *testing.T) {
	fs := newFS(t)
	j, _ := open(t, fs)
	data, _ := add(t, j, Data, "some data")
	add(t, j, Op, "first")
	second, _ := add(t, j, Op, "second")
	add(t, j, Op, "third")
	require.NoError(t, j.Close())
	flip(t, j, address.ToFileOffset(data.Offset))
	flip(t, j, address.ToFileOffset(second.Offset))

	j, ops := open(t, fs)
	require.Equal(t, replayed{0: "first", 2: "third"}, ops)
	require.EqualValues(t, 3, j.Position().Ops)
	require.ErrorIs(t, j.ReadAt(make([]byte, 1), data.Addr), errs.ErrDamaged)
}

func TestAnAddressInACutTailIsNeverReused(t *testing.T) {
	fs := newFS(t)
	j, _ := open(t, fs)
	lost, _ := add(t, j, Data, strings.Repeat("a", 1000))
	j, _ = open(t, fs.CrashClone(vfs.CrashCloneCfg{}))
	keepCached, _ := add(t, j, Data, strings.Repeat("b", 2000))
	require.Greater(t, keepCached.Epoch, lost.Epoch)
	require.ErrorIs(t, j.ReadAt(make([]byte, 1), lost.Slice(500, 1).Addr), errs.ErrDamaged)
}

func TestAFailedSyncIsFinal(t *testing.T) {
	var failing atomic.Bool
	j, _ := open(t, errorfs.Wrap(newFS(t), errorfs.InjectorFunc(func(op errorfs.Op) error {
		if op.Kind == errorfs.OpFileSyncData && failing.Swap(false) {
			return syscall.EIO
		}
		return nil
	})))
	_, end := add(t, j, Op, "op")
	failing.Store(true)
	require.ErrorIs(t, j.Sync(end), errs.ErrFailed)
	require.ErrorIs(t, j.Sync(end), errs.ErrFailed, "the host would now say yes")
	_, _, err := j.Append(Op, Freeing, []byte("later"))
	require.ErrorIs(t, err, errs.ErrFailed)
}

func TestAWriteThatFailsBehindItsAppendFailsEverySyncAndReadOfIt(t *testing.T) {
	for name, use := range map[string]func(*Journal, Range, Position) error{
		"sync":  func(j *Journal, _ Range, end Position) error { return j.Sync(end) },
		"read":  func(j *Journal, r Range, _ Position) error { return j.ReadAt(make([]byte, r.Len), r.Addr) },
		"close": func(j *Journal, _ Range, _ Position) error { return j.Close() },
	} {
		var failing atomic.Bool
		j, _ := open(t, errorfs.Wrap(newFS(t), errorfs.InjectorFunc(func(op errorfs.Op) error {
			if op.Kind == errorfs.OpFileWriteAt && failing.Swap(false) {
				return syscall.EIO
			}
			return nil
		})))
		failing.Store(true)
		r, end := add(t, j, Data, strings.Repeat("a", bufferSize))
		add(t, j, Op, "later")
		require.ErrorIs(t, use(j, r, end), errs.ErrFailed, name)
		require.Less(t, j.Written(), end.Byte, name)
	}
}

func TestWaitersShareOneSync(t *testing.T) {
	var syncs atomic.Int32
	var gate sync.RWMutex
	j, _ := open(t, errorfs.Wrap(newFS(t), errorfs.InjectorFunc(func(op errorfs.Op) error {
		if op.Kind == errorfs.OpFileSyncData {
			gate.RLock()
			defer gate.RUnlock()
			syncs.Add(1)
		}
		return nil
	})))
	syncs.Store(0)
	gate.Lock()
	var waiters sync.WaitGroup
	for range 32 {
		_, end := add(t, j, Op, "op")
		waiters.Go(func() {
			if err := j.Sync(end); err != nil {
				t.Error(err)
			}
		})
	}
	gate.Unlock()
	waiters.Wait()
	require.LessOrEqual(t, syncs.Load(), int32(2))
}
