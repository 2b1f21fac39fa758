package transfer

import (
	"errors"
	"fmt"
	"os"
	"path"
	"syscall"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/vfs"
)

// A Report lists up to maxListedACLs of the entries that lost an ACL, or fewer once their paths pass maxListedBytes.
const maxListedACLs, maxListedBytes = 1000, 1 << 20

// Report says what an import could not keep.
type Report struct {
	// DroppedACLs are the first of the DroppedACLCount entries that had ACLs.
	DroppedACLs     []*coppicev1.DroppedAcl
	DroppedACLCount int64

	listedBytes int // the length of the listed paths
}

// add notes the ACLs that were dropped from a path, if any were.
func (r *Report) add(name string, dropped *coppicev1.DroppedAcl) {
	if dropped == nil {
		return
	}
	r.DroppedACLCount++
	if len(r.DroppedACLs) < maxListedACLs && r.listedBytes <= maxListedBytes {
		r.listedBytes += len(name)
		dropped.Path = []byte(name)
		r.DroppedACLs = append(r.DroppedACLs, dropped)
	}
}

// ToDisk writes a source into a new disk. As with tar, missing directories are made, a later entry
// replaces an earlier one, and owners are kept only if the server runs as root. Data that is the same in
// one of the frozen sessions shareWith is shared with it.
func ToDisk(files *engine.Files, source Source, shareWith ...*engine.Files) (Report, error) {
	w := &diskWriter{files: files, dirs: map[engine.Ino]lateAttrs{}, sharer: newSharer(shareWith)}
	defer w.sharer.moveTo("")
	w.parents = cursor[engine.Ino]{root: engine.Root, enter: w.directory}
	if err := receive(source, w); err != nil {
		return Report{}, err
	}
	for dir, late := range w.dirs {
		_, err := files.SetAttr(dir, engine.AttrChange{Modified: &late.modified})
		if err == nil && late.defaultACL != nil {
			err = files.SetXattr(dir, vfs.DefaultACL, late.defaultACL, engine.XattrAny)
		}
		if err != nil && !errors.Is(err, engine.ErrStale) { // ErrStale means that a later entry replaced the directory.
			return Report{}, err
		}
	}
	return w.report, nil
}

// lateAttrs are what a directory gets last, since new entries would change its time, and would inherit its default ACL.
type lateAttrs struct {
	modified   time.Time
	defaultACL []byte
}

type diskWriter struct {
	files *engine.Files
	dirs  map[engine.Ino]lateAttrs

	// These are about the last entry.
	ino      engine.Ino
	file     *engine.File
	narrowed bool // Its mode was narrowed, for an ACL that was dropped.

	parents cursor[engine.Ino]
	sharer  *sharer
	report  Report
}

func owner(uid, gid uint32) (uint32, uint32) {
	if os.Geteuid() == 0 {
		return uid, gid
	}
	return uint32(os.Geteuid()), uint32(os.Getegid())
}

// directory returns a directory's inode, making it if need be. It follows no symbolic link.
func (w *diskWriter) directory(parent engine.Ino, name, path string) (engine.Ino, error) {
	attr, err := w.files.Lookup(parent, name)
	if errors.Is(err, engine.ErrNotFound) {
		uid, gid := owner(0, 0)
		attr, err = w.files.Make(parent, name, engine.Spec{Mode: syscall.S_IFDIR | 0o755, UID: uid, GID: gid})
	}
	if err != nil {
		return 0, err
	}
	if attr.Type() == syscall.S_IFLNK {
		return 0, errThroughSymlink(path)
	}
	if !attr.IsDir() {
		return 0, fmt.Errorf("%q is %w", path, engine.ErrNotDir)
	}
	return attr.Ino, nil
}

func (w *diskWriter) start(name string, e *coppicev1.Entry) (err error) {
	if e.GetLinkTo() == nil {
		w.dropACLs(name, e)
	}
	var attr engine.Attr
	switch {
	case w.files.Kind() == engine.KindBlock || name == "." && fileType(e) == syscall.S_IFDIR:
		attr, err = w.files.Resolve(name)
	case e.GetLinkTo() != nil:
		return w.link(name, e.GetLinkTo())
	default:
		spec := engine.Spec{Mode: e.GetMode(), Device: e.GetDevice(), Target: string(e.GetTarget())}
		attr, err = w.addName(name, fileType(e) == syscall.S_IFDIR,
			func(dir engine.Ino, base string) (engine.Attr, error) {
				return w.files.Make(dir, base, spec)
			})
	}
	w.ino = attr.Ino
	if err == nil && hasData(e) {
		w.sharer.moveTo(name)
		w.file, err = w.files.Open(attr.Ino, true)
	}
	return err
}

func (w *diskWriter) dropACLs(name string, e *coppicev1.Entry) {
	dropped := narrowForACLs(e)
	w.narrowed = dropped.GetMode() != dropped.GetOldMode()
	w.report.add(name, dropped)
}

func (w *diskWriter) link(name string, rawTarget []byte) error {
	target, err := cleanPath(rawTarget)
	if err != nil {
		return err
	}
	attr, err := w.files.Resolve(target)
	if err != nil {
		return fmt.Errorf("%w: it is a hard link to %q, which does not come before it", engine.ErrInvalid, target)
	}
	if target == name {
		return nil // Tar writes a file that is listed twice as a link to itself.
	}
	_, err = w.addName(name, false, func(dir engine.Ino, base string) (engine.Attr, error) {
		return w.files.Link(attr.Ino, dir, base)
	})
	return err
}

// addName adds a name, replacing any existing entry unless both are directories.
func (w *diskWriter) addName(
	name string, isDir bool, add func(engine.Ino, string) (engine.Attr, error),
) (engine.Attr, error) {
	dir, err := w.parents.seek(path.Dir(name))
	if err != nil {
		return engine.Attr{}, err
	}
	base := path.Base(name)
	attr, err := add(dir, base)
	if !errors.Is(err, engine.ErrExists) {
		return attr, err
	}
	attr, err = w.files.Lookup(dir, base)
	switch {
	case err != nil || attr.IsDir() && isDir:
		return attr, err
	case attr.IsDir():
		err = w.files.Rmdir(dir, base)
	default:
		err = w.files.Unlink(dir, base)
	}
	if err != nil {
		return attr, err
	}
	return add(dir, base)
}

func (w *diskWriter) write(offset int64, data []byte) error {
	if w.sharer.share(w.file, offset, data) {
		return nil
	}
	_, err := w.file.WriteAt(data, offset)
	return err
}

func (w *diskWriter) finish(_ string, e *coppicev1.Entry) error {
	if hasData(e) {
		defer w.file.Close()
	}
	if e.GetLinkTo() != nil || w.files.Kind() == engine.KindBlock {
		return nil
	}
	uid, gid := owner(e.GetUid(), e.GetGid())
	modified := e.GetModified().AsTime()
	change := engine.AttrChange{UID: &uid, GID: &gid, Accessed: &modified, Modified: &modified}
	switch fileType(e) {
	case syscall.S_IFREG:
		change.Size = new(e.GetSize())
	case syscall.S_IFDIR:
		change.Mode, w.dirs[w.ino] = new(e.GetMode()), lateAttrs{modified: modified}
	}
	if _, err := w.files.SetAttr(w.ino, change); err != nil {
		return err
	}
	return w.setXattrs(e) // They come last, since a write or a new owner drops capabilities.
}

func (w *diskWriter) setXattrs(e *coppicev1.Entry) (err error) {
	for _, xattr := range e.GetXattrs() {
		name := string(xattr.GetName())
		switch {
		case !keepsXattr(e, xattr):
		case name == vfs.DefaultACL:
			w.dirs[w.ino] = lateAttrs{modified: e.GetModified().AsTime(), defaultACL: xattr.GetValue()}
		default:
			if err := w.files.SetXattr(w.ino, name, xattr.GetValue(), engine.XattrAny); err != nil {
				return err
			}
		}
	}
	if w.narrowed { // An ACL that was kept may have widened the mode again.
		_, err = w.files.SetAttr(w.ino, engine.AttrChange{Mode: new(e.GetMode())})
	}
	return err
}
