package filesys

import "github.com/coppicefs/coppice/vfs"

// This file combines operations as a mount's requests do, for the server and for a client with a delegation.

// Create makes a regular file. With no name, it is MakeUnnamed.
func (t *Txn) Create(dir Ino, name string, spec Spec) (Attr, error) {
	if name == "" {
		return t.MakeUnnamed(dir, spec)
	}
	attr, err := t.Make(dir, name, spec)
	if err != nil {
		return attr, err
	}
	return attr, RequireFile(attr)
}

// ReadDirPage is ReadDir, with the directory's parent on the first page. It leaves the attributes to the caller.
func (v View) ReadDirPage(dir Ino, after Cookie, limit int) (page vfs.DirPage, err error) {
	if v.Guard != nil {
		page.Entries, err = v.Guard.ReadDir(v, dir, after, limit)
	} else {
		page.Entries, err = v.ReadDir(dir, after, limit)
	}
	if err == nil && after <= ReservedCookies {
		page.Parent, err = v.Parent(dir)
	}
	return page, err
}

// Seek is SeekHole or SeekData for any offset of a file with a given size.
func (v View) Seek(ino Ino, offset, size int64, hole bool) (int64, error) {
	switch {
	case offset < 0 || offset >= size:
		return 0, vfs.ErrNoData
	case hole:
		return v.SeekHole(ino, offset, size)
	}
	return v.SeekData(ino, offset, size)
}
