package filesys

import "github.com/coppicefs/coppice/internal/errs"

// RenameMode says what a rename does when the new name is taken.
type RenameMode int

// The modes of renameat2(2).
const (
	Replace RenameMode = iota
	NoReplace
	Exchange
)

// Rename moves a name in one step.
func (t *Txn) Rename(fromIno Ino, fromName string, toIno Ino, toName string, mode RenameMode) error {
	fromDir, from, err := t.editEntry(fromIno, fromName)
	if err != nil {
		return err
	}
	toDir, to, err := t.editEntry(toIno, toName)
	switch {
	case err != nil:
		return err
	case from.Ino == 0 || mode == Exchange && to.Ino == 0:
		return errs.ErrNotFound
	case mode == NoReplace && to.Ino != 0:
		return errs.ErrExists
	case from.Ino == to.Ino:
		t.edited = nil
		return nil
	}
	moves := []move{{from, fromIno, toIno}}
	if mode == Exchange {
		moves = append(moves, move{to, toIno, fromIno})
	}
	for _, m := range moves {
		if _, err := t.edit(m.entry.Ino); err != nil { // This sets its change time.
			return err
		}
	}
	if err := t.checkMoves(moves...); err != nil {
		return err
	}

	// A name keeps its place in the listing where it can, so that a reader sees it exactly once.
	moved := DirEntry{toName, from.Ino, from.Type, to.Cookie}
	switch {
	case mode == Exchange:
		t.deleteEntry(toDir, to)
	case to.Ino != 0:
		err = t.unlink(toDir, to, from.isDir())
	case fromIno == toIno:
		moved.Cookie = from.Cookie
	default:
		moved.Cookie = toDir.nextCookie()
	}
	t.deleteEntry(fromDir, from)
	t.putEntry(toDir, moved)
	if mode == Exchange {
		t.putEntry(fromDir, DirEntry{fromName, to.Ino, to.Type, from.Cookie})
	}
	return err
}
