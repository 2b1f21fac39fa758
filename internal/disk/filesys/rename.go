package filesys

import (
	"syscall"

	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Rename moves a name in one step. A whiteout that it leaves belongs to the owner of its directory.
func (t *Txn) Rename(fromIno Ino, fromName string, toIno Ino, toName string, mode vfs.RenameMode) error {
	fromDir, from, err := t.editEntry(fromIno, fromName)
	if err != nil {
		return err
	}
	toDir, to, err := t.editEntry(toIno, toName)
	switch {
	case err != nil:
		return err
	case from.Ino == 0 || mode == vfs.RenameExchange && to.Ino == 0:
		return errs.ErrNotFound
	case (mode == vfs.RenameNoReplace || mode == vfs.RenameWhiteoutNoReplace) && to.Ino != 0:
		return errs.ErrExists
	case from.Ino == to.Ino:
		t.edited = nil
		return nil
	}
	moves := []move{{from, fromIno, toIno}}
	if mode == vfs.RenameExchange {
		moves = append(moves, move{to, toIno, fromIno})
	}
	if err := t.CheckUnlink(fromDir, from.Ino); err != nil { // This also sets the inode's change time.
		return err
	}
	if to.Ino != 0 {
		err = t.CheckUnlink(toDir, to.Ino)
	} else {
		err = t.CheckGrow(toDir)
	}
	if err != nil {
		return err
	}
	if err := t.checkMoves(moves...); err != nil {
		return err
	}

	if err := t.noteMovedDirs(moves); err != nil {
		return err
	}

	// A name keeps its position in the listing where it can, so that a reader sees it exactly once.
	whiteout := mode == vfs.RenameWhiteout || mode == vfs.RenameWhiteoutNoReplace
	moved := DirEntry{Name: toName, Ino: from.Ino, Type: from.Type, Cookie: to.Cookie}
	switch {
	case mode == vfs.RenameExchange:
		t.deleteEntry(toDir, to)
	case to.Ino != 0:
		if err := t.UnlinkEntry(toDir, to, from.IsDir()); err != nil {
			return err
		}
	case fromIno == toIno && !whiteout:
		moved.Cookie = from.Cookie
	default:
		moved.Cookie = toDir.nextCookie()
	}
	t.deleteEntry(fromDir, from)
	t.putEntry(toDir, moved)
	if mode == vfs.RenameExchange {
		t.putEntry(fromDir, DirEntry{Name: fromName, Ino: to.Ino, Type: to.Type, Cookie: from.Cookie})
	}
	if whiteout {
		_, err = t.AddInode(fromDir, from, Spec{Mode: syscall.S_IFCHR, UID: fromDir.UID, GID: fromDir.GID})
	}
	return err
}

// noteMovedDirs records when directories were renamed, since their files have then arrived at new paths.
func (t *Txn) noteMovedDirs(moves []move) error {
	for _, m := range moves {
		if !m.entry.IsDir() {
			continue
		}
		dir, err := t.EditAny(m.entry.Ino)
		if err != nil {
			return err
		}
		dir.Written = max(dir.Written+1, t.Now.UnixNano())
	}
	return nil
}
