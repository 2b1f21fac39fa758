package replica

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"io/fs"

	"github.com/cockroachdb/pebble/v2/vfs"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// The replica file holds its State twice. The copies are rewritten in place, one after the other, so
// that needs no space on a full host disk, and neither a torn write nor a bad sector loses a vote.
//
//	0         4        8                    slotSize
//	+---------+--------+-------+------------+
//	| CRC-32  | length | State | left over  |    twice
//	+---------+--------+-------+------------+
const slotSize = 16 << 10

// ReadState returns the content of a replica file, which is empty if there is none.
func ReadState(fsys vfs.FS, path string) (*State, error) {
	f, err := fsys.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return &State{}, nil
	} else if err != nil {
		return nil, errs.New(errs.ErrFailed, "open the store: %w", err)
	}
	b, err := io.ReadAll(f)
	if err = errors.Join(err, f.Close()); err != nil {
		return nil, errs.New(errs.ErrFailed, "open the store: %w", err)
	}
	return decodeState(path, b)
}

func decodeState(path string, b []byte) (*State, error) {
	for ; len(b) >= slotSize; b = b[slotSize:] {
		end := 8 + uint64(binary.LittleEndian.Uint32(b[4:]))
		if end <= slotSize && binary.LittleEndian.Uint32(b) == crc32.ChecksumIEEE(b[4:end]) {
			state := &State{}
			return state, record.Decode(b[8:end], state)
		}
	}
	return nil, errs.New(errs.ErrDamaged, "%s is damaged; empty the data directory, and the node rejoins its cluster", path)
}

// WriteState makes a state durable. The first time, the file appears whole or not at all.
func WriteState(fsys vfs.FS, path string, state *State) error {
	state.Version = record.Version
	slot, err := proto.MarshalOptions{}.MarshalAppend(make([]byte, 8, slotSize), state)
	if err != nil || len(slot) > slotSize {
		return errs.New(errs.ErrInvalid, "the cluster's description does not fit %s", path)
	}
	binary.LittleEndian.PutUint32(slot[4:], uint32(len(slot)-8))
	binary.LittleEndian.PutUint32(slot, crc32.ChecksumIEEE(slot[4:]))

	if _, err = fsys.Stat(path); errors.Is(err, fs.ErrNotExist) {
		if err = writeSlots(fsys, path+".new", slot[:slotSize]); err == nil {
			err = errors.Join(fsys.Rename(path+".new", path), journal.SyncDir(fsys, fsys.PathDir(path)))
		}
	} else if err == nil {
		err = writeSlots(fsys, path, slot)
	}
	if err != nil {
		return errs.New(errs.ErrFailed, "write %s: %w", path, err)
	}
	return nil
}

func writeSlots(fsys vfs.FS, path string, slot []byte) error {
	f, err := fsys.OpenReadWrite(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	for at := int64(0); at < 2*slotSize && err == nil; at += slotSize {
		if _, err = f.WriteAt(slot, at); err == nil {
			err = f.SyncData()
		}
	}
	return errors.Join(err, f.Close())
}

func pointOf(b journal.Batch) *Point {
	return &Point{Index: b.Index, Term: b.Term, Place: b.End, Ops: b.Ops}
}

// batch has only what the next batch needs of it.
func (p *Point) batch() journal.Batch {
	return journal.Batch{Index: p.GetIndex(), Term: p.GetTerm(), End: p.GetPlace(), Ops: p.GetOps()}
}
