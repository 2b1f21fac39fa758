package packs

import (
	"context"
	"errors"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/bufpool"
)

const (
	parallelUploads = 3
	// contentPerPack bounds a pack's content, as a multiple of its size, however well it compresses.
	contentPerPack = 4
	maxPlainFrames = 15
)

// upload turns ranges into packs, and stores them while it makes the next. Its packs are safe from
// cleaning until it is closed, which must follow the swap that adds them.
type upload struct {
	s      *Store
	state  *bucketState
	ctx    context.Context
	cancel context.CancelFunc
	puts   *errgroup.Group
	packs  []*record.Pack
	// keepData puts packs of data in the cache too. Nodes always go there, so that writes go on while
	// the bucket is down.
	keepData bool
	// stored, if set, is told of each pack that the bucket has.
	stored func(*record.Pack)

	// The pack being made.
	pack    *record.Pack
	codec   frame.Codec
	footer  footer
	frames  []byte
	content []byte // not yet in a frame

	plainFrames, backoff int  // frames to leave uncompressed, now and after the next failure
	staysPlain           bool // the range being added is not to be compressed
}

func (s *Store) newUpload(ctx context.Context) *upload {
	u := &upload{s: s, state: s.current.Load()}
	ctx, u.cancel = context.WithCancel(ctx)
	u.puts, u.ctx = errgroup.WithContext(ctx)
	u.puts.SetLimit(parallelUploads)
	return u
}

// errSkip is how a reader has bytes left out of the packs.
var errSkip = errors.New("leave these bytes out")

// add appends a range. Ranges must come in order, and the caller calls finishPack when their bucket or lane changes.
func (u *upload) add(lane record.Lane, r journal.Range, read func([]byte, journal.Addr) error) error {
	if err := context.Cause(u.ctx); err != nil {
		return err
	}
	held := len(u.content)
	grown := slices.Grow(u.content, int(r.Len))[:held+int(r.Len)]
	if err := read(grown[held:], r.Addr); errors.Is(err, errSkip) {
		return u.addBlocks(lane, r, read)
	} else if err != nil {
		return err
	}
	u.content = grown
	if u.pack == nil {
		u.begin(lane, r.Addr)
	}
	if at, listed := slices.BinarySearch(u.pack.Tenants, r.Account.Tenant()); !listed {
		u.pack.Tenants = slices.Insert(u.pack.Tenants, at, r.Account.Tenant())
	}
	u.footer.add(r)
	u.staysPlain = u.isPlainOnHost(lane, r.Addr)
	u.writeFrames(frameSize)
	if full := u.s.opts.PackBytes; int64(len(u.frames)+len(u.content)) >= full-full/16 ||
		u.footer.bytes >= contentPerPack*full || len(u.footer.ranges) >= maxRanges {
		u.finishPack()
	}
	return nil
}

// addBlocks saves what it can of a range that cannot be read whole.
func (u *upload) addBlocks(lane record.Lane, r journal.Range, read func([]byte, journal.Addr) error) error {
	blocks := r.Blocks()
	for i := 0; i < len(blocks) && len(blocks) > 1 && lane == record.Data; i++ {
		if err := u.add(lane, blocks[i], read); err != nil {
			return err
		}
	}
	return nil
}

func (u *upload) begin(lane record.Lane, from journal.Addr) {
	u.pack, u.footer = &record.Pack{Home: uint64(from.Account.Home()), Lane: lane, From: record.NewAddr(from)}, footer{}
	u.pack.Object, u.codec = u.state.newObject(packFolder)
	u.plainFrames, u.backoff = 0, 0
	u.frames = bufpool.Get(len(u.frames))[:0] // The pack is likely to be as large as the last one.
	u.packs = append(u.packs, u.pack)

	u.s.mu.Lock()
	defer u.s.mu.Unlock()
	u.s.uploading[nameOf(u.pack)] = true
}

// writeFrames makes frames of the content for as long as there is at least so much of it.
func (u *upload) writeFrames(least int) {
	rest := u.content
	for len(rest) >= least {
		n := min(len(rest), frameSize)
		u.writeFrame(rest[:n])
		rest = rest[n:]
	}
	if len(rest) < len(u.content) {
		u.content = append(u.content[:0], rest...)
	}
}

// writeFrame adds one frame. While compression does not pay, it is tried ever more rarely, since failing is slow.
func (u *upload) writeFrame(content []byte) {
	u.frames = bufpool.Grow(u.frames, 2*len(content))
	switch {
	case u.staysPlain:
		u.appendPlain(content)
	case u.plainFrames > 0:
		u.plainFrames--
		u.appendPlain(content)
	default:
		u.appendCompressed(content)
	}
	u.footer.frameEnds = append(u.footer.frameEnds, int64(len(u.frames)))
}

// appendCompressed adds a plain frame instead if compression does not pay.
func (u *upload) appendCompressed(content []byte) {
	var shrank bool
	u.frames, shrank = u.codec.TryAppend(u.frames, content)
	if shrank {
		u.backoff = 0
		return
	}
	u.appendPlain(content)
	u.plainFrames, u.backoff = u.backoff, min(2*u.backoff+1, maxPlainFrames)
}

// appendPlain adds a frame that is not compressed, and splits it if it may.
func (u *upload) appendPlain(content []byte) {
	size := frameSize
	if len(content) == frameSize && u.pack.GetLane() == record.Data && u.s.opts.Format() >= splitFormat {
		size = blockSize
	}
	for block := range slices.Chunk(content, size) {
		u.frames = u.codec.AppendPlain(u.frames, block)
	}
}

// isPlainOnHost reports whether an address is in a folder that keeps its data in segments, and is not compressed there.
// Cleaning leaves such data so, and a small read of it stays as cheap as it was. Compressed data must not grow, since
// the host may be full.
func (u *upload) isPlainOnHost(lane record.Lane, addr journal.Addr) bool {
	if lane != record.Data || !u.s.wantsResident() {
		return false
	}
	pack := u.state.tables[record.Partition{Home: addr.Account.Home(), Lane: lane}].find(addr)
	return pack != nil && pack.GetObject().GetSize() >= pack.GetBytes()
}

// finishPack ends the pack being made, if there is one, and starts to store it.
func (u *upload) finishPack() {
	if u.pack == nil {
		return
	}
	u.writeFrames(1)
	pack, buf, f := u.pack, u.frames, u.footer
	pack.To = record.NewAddr(f.ranges[len(f.ranges)-1].Next())
	pack.Footer, pack.Ranges, pack.Bytes = int64(len(buf)), int64(len(f.ranges)), f.bytes
	buf, u.pack = u.codec.Append(buf, f.encode()), nil

	keep := u.s.opts.Cache != nil && (pack.GetLane() == record.Nodes || u.keepData)
	u.puts.Go(func() error {
		defer bufpool.Put(buf)
		if err := u.s.put(u.ctx, pack.GetObject(), buf); err != nil {
			return err
		}
		if keep {
			u.s.addToCache(pack.GetObject(), buf)
		}
		if u.stored != nil {
			u.stored(pack)
		}
		return nil
	})
}

// finish returns once the bucket has every pack.
func (u *upload) finish() error {
	u.finishPack()
	return u.puts.Wait()
}

// close ends the upload. If its packs were not published, the next cleaning finds them.
func (u *upload) close(published bool) {
	u.cancel()
	_ = u.puts.Wait() // whatever failed first has been reported
	u.s.mu.Lock()
	defer u.s.mu.Unlock()
	for _, p := range u.packs {
		delete(u.s.uploading, nameOf(p))
		u.s.cleaner.listed = u.s.cleaner.listed && published
	}
}
