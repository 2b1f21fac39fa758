package volume

import (
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// ShareFrom makes n bytes at offset share the data that a file of another volume has at the same offset. The source's
// session must be frozen, and must not be closed during the call: its pin keeps the data live until this file has it.
func (f *File) ShareFrom(source *File, offset, n int64) error {
	from, to := source.session, f.session
	switch {
	case !from.frozen || from.transient || source.virtual != nil:
		return errs.New(errs.ErrInvalid, "data can be shared only from a frozen session")
	case from.volume.tenant != to.volume.tenant:
		return errs.New(errs.ErrInvalid, "data can be shared only within a tenant")
	case from.volume.Link() != nil || to.volume.Link() != nil:
		return errs.New(errs.ErrInvalid, "a linked disk cannot share data with another disk")
	}
	for end := offset + n; ; {
		if err := f.admit(journal.UserData, offset, end-offset); err != nil || offset == end {
			return err
		}
		span, err := read(source.ended, from, func(view filesys.View) (filesys.SharedSpan, error) {
			return view.SharedSpan(source.ino, offset, end-offset)
		})
		if err != nil {
			return err
		}
		if err := f.edit(journal.UserData, func(c filesys.Content) error { return c.Share(offset, span) }); err != nil {
			return err
		}
		offset += span.Length
	}
}
