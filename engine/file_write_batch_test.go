package engine

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

func pageWrites(content string, pages ...int) (writes []BatchedWrite) {
	for _, page := range pages {
		offset := page * dbPage
		writes = append(writes, BatchedWrite{Data: []byte(content[offset:][:dbPage]), Offset: int64(offset)})
	}
	return writes
}

func TestABatchOfPagesIsOneOp(t *testing.T) {
	f := newFixture(t)
	disk, content := f.createBlock("a", 32*dbPage), noise(1, 32*dbPage)
	before := f.store.Position().Ops
	require.Equal(t, 32, must(disk.WriteBatch(pageWrites(content, testRand().Perm(32)...))))
	require.Equal(t, before+1, f.store.Position().Ops)
	require.NoError(t, disk.Sync())
	f.crash()
	require.Equal(t, content, f.image("a"))
}

func TestABatchStopsAtTheWriteThatFails(t *testing.T) {
	f, content := newFixture(t), noise(1, 64*dbPage)
	done, err := f.createBlock("short", 4*dbPage).WriteBatch(pageWrites(content, 0, 1, 4, 2))
	require.ErrorIs(t, err, ErrNoSpace)
	require.Equal(t, 2, done)
	require.Equal(t, content[:2*dbPage]+zeros(2*dbPage), f.image("short"))

	must(f.CreateTenant(t.Context(), "acme", TenantOptions{Quota: new(int64(32*dbPage + dbPage/2))}))
	f.Access = must(f.In("acme"))
	done, err = f.createBlock("a", 64*dbPage).WriteBatch(pageWrites(content, testRand().Perm(64)...))
	require.ErrorIs(t, err, ErrQuota)
	require.Equal(t, 32, done)
}

// Data that a commit has found dead is left out of the bucket, so a batch that it overtakes must append its data again.
func TestBatchesThatCommitsOvertakeLoseNothing(t *testing.T) {
	const pages = 1024
	f := newFixture(t, remote)
	disk, content := f.createBlock("a", pages*dbPage), noise(1, pages*dbPage)
	must(disk.WriteAt(make([]byte, pages*dbPage), 0)) // Writes that cut one extent take an op each.
	written := make(chan struct{})
	var flushes sync.WaitGroup
	flushes.Go(func() {
		for {
			select {
			case <-written:
				return
			default:
				must(0, f.Flush(t.Context()))
			}
		}
	})
	require.Equal(t, pages, must(disk.WriteBatch(pageWrites(content, testRand().Perm(pages)...))))
	close(written)
	flushes.Wait()
	require.Empty(t, f.damage())
	f.store.DropCaches()
	require.Equal(t, content, f.image("a"))
}
