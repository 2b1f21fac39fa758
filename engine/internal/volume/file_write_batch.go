package volume

import (
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/vfs"
)

// BatchedWrite is one of the writes of a WriteBatch.
type BatchedWrite struct {
	Data   []byte
	Offset int64
}

// maxBatchedWrites bounds how long one batch keeps the volume locked.
const maxBatchedWrites = 64

// WriteBatch makes writes in order until one fails, and returns how many it has made. Pages of a block disk share their
// admission, their locks and their op.
func (f *File) WriteBatch(writes []BatchedWrite) (done int, err error) {
	for done < len(writes) {
		if n, bytes := f.batchable(writes[done:]); n > 1 && f.mayAdmitTogether(bytes) {
			n, err = f.writeTogether(writes[done:][:n], bytes)
			done += n
			if err != nil {
				return done, err
			}
			continue
		}
		if err := f.Write(writes[done].Data, writes[done].Offset, vfs.WriteOptions{}); err != nil {
			return done, err
		}
		done++
	}
	return done, nil
}

// batchable counts the first writes that need none of Write's special cases, and their bytes.
func (f *File) batchable(writes []BatchedWrite) (n int, bytes int64) {
	v := f.session.volume
	if !v.IsBlock() || !f.writable || f.session.remote != nil { // A lease numbers each write.
		return 0, 0
	}
	size := v.Info().GetSize()
	for _, w := range writes[:min(len(writes), maxBatchedWrites)] {
		length := int64(len(w.Data))
		if length < filesys.SmallWrite || bytes+length > maxDataRecord || w.Offset < 0 || w.Offset > size-length {
			break
		}
		n, bytes = n+1, bytes+length
	}
	return n, bytes
}

// mayAdmitTogether is false near the quota, where some of the writes may fit though all of them do not.
func (f *File) mayAdmitTogether(bytes int64) bool {
	tenant := f.session.volume.tenant
	quota := tenant.Settings().GetQuota()
	return quota == 0 || tenant.Used()+bytes <= quota
}

func (f *File) writeTogether(writes []BatchedWrite, bytes int64) (done int, err error) {
	if err := f.session.admit(f.ended, journal.UserData, bytes); err != nil {
		return 0, err
	}
	extents := make([]filesys.Extent, len(writes))
	appendRest := func() error {
		for i := done; i < len(writes); i++ {
			stored, err := f.session.volume.tenant.Put(writes[i].Data)
			if err != nil {
				return err
			}
			extents[i] = filesys.Extent{From: writes[i].Offset, To: writes[i].Offset + stored.Len, Data: stored}
		}
		return nil
	}
	if err := appendRest(); err != nil {
		return 0, err
	}
	for done < len(writes) {
		var placed int
		err := f.session.changeAdmitted(f.ended, journal.UserData, appendRest, func(t *filesys.Txn) error {
			c, err := f.content(t, false)
			if err != nil {
				return err
			}
			placed, err = c.WriteApart(extents[done:])
			return err
		})
		if err != nil {
			return done, err
		}
		done += placed
	}
	return done, nil
}
