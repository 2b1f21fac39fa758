package linkfs

import (
	"cmp"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/vfs"
)

// A directory is usually read newest entry first. One whose names are still arriving is read oldest first instead, and
// this bit in its cookies says so.
const streamed vfs.Cookie = 1 << 62

// Progress is how far a directory has been imported.
type Progress struct {
	// Source is nil if the directory takes no names from a bucket.
	Source     *record.Source
	LastCookie vfs.Cookie
}

// Complete reports whether the directory has every name.
func (p Progress) Complete() bool { return p.Source == nil || p.Source.GetListed() }

// ProgressOf returns how far a directory has been imported.
func ProgressOf(v filesys.View, dir vfs.Ino) (Progress, error) {
	source, err := Source(v, dir)
	if source == nil {
		return Progress{}, err
	}
	v.AllowProvisional = true
	var n filesys.Inode
	if err := v.Load(dir, &n); err != nil || !n.IsDir() {
		return Progress{}, err
	}
	return Progress{source, n.LastCookie()}, nil
}

// ReadDir is part of filesys.ImportGuard. Only the last page of a listing is short.
func (g Guard) ReadDir(v filesys.View, dir vfs.Ino, after vfs.Cookie, limit int) ([]vfs.DirEntry, error) {
	starting := after <= filesys.ReservedCookies
	if !starting && after&streamed == 0 {
		return v.ReadDir(dir, after, limit)
	}
	p, err := ProgressOf(v, dir)
	if err != nil {
		return nil, err
	}
	if starting && p.Source != nil {
		g.Reading(dir)
	}
	if starting && (p.Complete() || p.LastCookie != 0 && !g.IsRecent(dir)) {
		return v.ReadDir(dir, after, limit)
	}
	if p.Source == nil { // The directory has been removed, or has lost its folder, since the last page.
		var n filesys.Inode
		if err := v.Load(dir, &n); err != nil {
			return nil, err
		}
		p.LastCookie = n.LastCookie()
	}

	// Later entries are left out, so that a listing ends even if its reader adds a file for each one that it sees.
	through := cmp.Or(vfs.Cookie(p.Source.GetListedThrough()), p.LastCookie)
	entries, err := v.ReadDirOldestFirst(dir, after&^streamed, through, limit)
	if err != nil {
		return nil, err
	}
	if len(entries) < limit && !p.Complete() {
		return nil, filesys.NotImported{Need: filesys.NeedMoreNames, Ino: dir, From: int64(p.LastCookie)}
	}
	for i := range entries {
		entries[i].Cookie |= streamed
	}
	return entries, nil
}
