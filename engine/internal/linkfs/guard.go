package linkfs

import (
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/vfs"
)

// Freshness knows when a tree last heard from its linked bucket.
type Freshness interface {
	// Due reports whether the bucket must be asked about a name, or with no name about a whole directory.
	// Answered says that the tree has an answer, which may be old.
	Due(dir vfs.Ino, name string, answered bool) bool
	// IsRecent reports whether all that a directory has imported so far is recent enough to show.
	IsRecent(dir vfs.Ino) bool
	// Reading says that a program has begun to read a directory.
	Reading(dir vfs.Ino)
}

// Guard is the filesys.ImportGuard of a tree that shows a linked bucket.
type Guard struct{ Freshness }

// RequireName is part of filesys.ImportGuard.
func (g Guard) RequireName(v filesys.View, dir vfs.Ino, name string, found bool) error {
	source, err := Source(v, dir)
	if source == nil {
		return err
	}
	folder := source.GetObject().GetKey()
	inBucket := objectfs.CheckKey(folder+name) == nil && (folder == "" || IsFolder(folder))
	if !inBucket {
		return nil
	}
	answered := found || source.GetListed()
	if !answered {
		answered, err = isKnownPath(v, folder+name)
		if err != nil {
			return err
		}
	}
	if g.Due(dir, name, answered) {
		return filesys.NotImported{Need: filesys.NeedName, Ino: dir, Name: name}
	}
	return nil
}

// RequireListing is part of filesys.ImportGuard.
func (g Guard) RequireListing(v filesys.View, dir vfs.Ino) error {
	source, err := Source(v, dir)
	if source == nil {
		return err
	}
	hasFolder := dir == vfs.Root || IsFolder(source.GetObject().GetKey())
	if hasFolder && g.Due(dir, "", source.GetListed()) {
		return filesys.NotImported{Need: filesys.NeedListing, Ino: dir}
	}
	return nil
}
