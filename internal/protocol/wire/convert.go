package wire

import (
	"time"

	"github.com/coppicefs/coppice/vfs"
)

// Each New function here converts a value of package vfs to a message, and each VFS method converts it back.

// NewTime converts a time that may be nil.
func NewTime(t *time.Time) *Time {
	if t == nil {
		return nil
	}
	return &Time{Seconds: t.Unix(), Nanos: uint32(t.Nanosecond())}
}

// VFS is the inverse of NewTime. It returns the zero time for nil.
func (t *Time) VFS() time.Time {
	if t == nil {
		return time.Time{}
	}
	return time.Unix(t.GetSeconds(), int64(t.GetNanos()))
}

func (t *Time) optional() *time.Time {
	if t == nil {
		return nil
	}
	return new(t.VFS())
}

// NewAttr converts an Attr. It returns nil for the zero Attr.
func NewAttr(a vfs.Attr) *Attr {
	if a.Ino == 0 {
		return nil
	}
	return &Attr{
		Ino: uint64(a.Ino), Mode: a.Mode, Uid: a.UID, Gid: a.GID, Links: a.Links, Device: a.Device,
		Size: a.Size, Allocated: a.Allocated,
		Accessed: NewTime(&a.Accessed), Modified: NewTime(&a.Modified), Changed: NewTime(&a.Changed),
		Born: NewTime(&a.Born), NoXattrs: a.NoXattrs, OtherWriter: a.OtherWriter,
	}
}

// VFS is the inverse of NewAttr.
func (a *Attr) VFS() vfs.Attr {
	return vfs.Attr{
		Ino: vfs.Ino(a.GetIno()), Mode: a.GetMode(), UID: a.GetUid(), GID: a.GetGid(), Links: a.GetLinks(),
		Device: a.GetDevice(),
		Size:   a.GetSize(), Allocated: a.GetAllocated(),
		Accessed: a.GetAccessed().VFS(), Modified: a.GetModified().VFS(), Changed: a.GetChanged().VFS(),
		Born: a.GetBorn().VFS(), NoXattrs: a.GetNoXattrs(), OtherWriter: a.GetOtherWriter(),
	}
}

// NewAttrChange converts an AttrChange. The result shares its pointers.
func NewAttrChange(c vfs.AttrChange) *AttrChange {
	return &AttrChange{
		Mode: c.Mode, Uid: c.UID, Gid: c.GID, Size: c.Size, Accessed: NewTime(c.Accessed),
		Modified: NewTime(c.Modified), DropSetId: c.DropSetID, Touch: c.Touch,
	}
}

// VFS is the inverse of NewAttrChange.
func (c *AttrChange) VFS() vfs.AttrChange {
	if c == nil {
		return vfs.AttrChange{}
	}
	return vfs.AttrChange{
		Mode: c.Mode, UID: c.Uid, GID: c.Gid, Size: c.Size,
		Accessed: c.GetAccessed().optional(), Modified: c.GetModified().optional(), DropSetID: c.GetDropSetId(),
		Touch: c.GetTouch(),
	}
}

// NewSpec converts a Spec.
func NewSpec(s vfs.Spec) *Spec {
	return &Spec{Mode: s.Mode, Uid: s.UID, Gid: s.GID, Device: s.Device, Target: []byte(s.Target), Masked: s.Masked}
}

// VFS is the inverse of NewSpec.
func (s *Spec) VFS() vfs.Spec {
	return vfs.Spec{
		Mode:   s.GetMode(),
		UID:    s.GetUid(),
		GID:    s.GetGid(),
		Device: s.GetDevice(),
		Target: string(s.GetTarget()),
		Masked: s.GetMasked(),
	}
}

// NewLock converts a Lock.
func NewLock(l vfs.Lock) *Lock {
	return &Lock{Mode: uint32(l.Mode), First: l.First, Last: l.Last, Owner: l.Owner, Flock: l.Flock, Pid: l.PID}
}

// VFS is the inverse of NewLock.
func (l *Lock) VFS() vfs.Lock {
	return vfs.Lock{
		Mode: vfs.LockMode(l.GetMode()), First: l.GetFirst(), Last: l.GetLast(), Owner: l.GetOwner(),
		Flock: l.GetFlock(), PID: l.GetPid(),
	}
}

// HasValidMode reports whether a request's mode is that of a rename or of an extended attribute.
func (r *Request) HasValidMode() bool {
	return r.GetMode() <= max(uint32(vfs.RenameWhiteoutNoReplace), uint32(vfs.XattrDropSetGID))
}

// Entries returns how many entries of a directory a request may be given.
func (r *Request) Entries() int { return int(min(max(r.GetCount(), 1), MaxEntries)) }

// SetDirPage makes a reply carry a page of a listing.
func (reply *Reply) SetDirPage(page vfs.DirPage) {
	reply.Count, reply.Entries = int64(page.Parent), make([]*Entry, len(page.Entries))
	for i, e := range page.Entries {
		reply.Entries[i] = &Entry{Name: []byte(e.Name), Ino: uint64(e.Ino), Type: e.Type, Cookie: uint64(e.Cookie)}
		if page.Attrs != nil {
			reply.Entries[i].Attr = NewAttr(page.Attrs[i])
		}
	}
}

// NewNames converts the names of extended attributes.
func NewNames(names []string) (converted [][]byte) {
	for _, name := range names {
		converted = append(converted, []byte(name))
	}
	return converted
}

// Inode returns the inode number that a request is about.
func (p *Place) Inode() vfs.Ino { return vfs.Ino(p.GetIno()) }

// Text returns the name that a request is about.
func (p *Place) Text() string { return string(p.GetName()) }
