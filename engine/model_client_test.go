package engine

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/vfs"
)

// ModelTree is a modelFS for tests outside the package, which may import the clients of remote sessions.
type ModelTree struct{ *modelFS }

// NewModelTree returns an empty one.
func NewModelTree() ModelTree { return ModelTree{newModelFS(0)} }

// Clone returns a copy that later steps leave alone.
func (m ModelTree) Clone() ModelTree { return ModelTree{m.clone()} }

// Describe returns a line for each path, in order.
func (m ModelTree) Describe() []string { return slices.Sorted(slices.Values(m.describe(""))) }

// DescribeFiles returns the same lines for a real file system.
func DescribeFiles(s *Files) ([]string, error) {
	lines, err := describeFiles(s, "", Root)
	return slices.Sorted(slices.Values(lines)), err
}

// Put gives a file in the root new content, as another writer has done. No step uses a name of more than one letter.
func (m ModelTree) Put(name, content string) {
	_ = m.add("/"+name, modelNode{mode: syscall.S_IFREG | 0o644}) // It may be there already.
	m.update("/"+name, func(n *modelNode) { n.data = content })
}

// modelStep is one random operation on a model and on a client's file system.
type modelStep struct {
	*modelFS
	fs  vfs.FileSystem
	rng *rand.Rand
}

// Step makes at most one change to both, or compares a part of them. It fails if they differ.
func (m ModelTree) Step(fs vfs.FileSystem, rng *rand.Rand) error {
	s := modelStep{m.modelFS, fs, rng}
	existing := s.pick(func(string) bool { return true })
	folder := s.pick(func(p string) bool { return m.node(p).isDir() && len(p) < 6 })
	fresh := folder + "/" + string(rune('a'+rng.IntN(4)))
	switch choice := rng.IntN(16); {
	case choice < 4 || existing == "":
		return s.make(fresh)
	case choice == 4:
		asDir := rng.IntN(2) == 0
		remove := map[bool]func(Ino, string) error{false: fs.Unlink, true: fs.Rmdir}[asDir]
		return s.inDir(existing, func(dir Ino, name string) error {
			return agree(remove(dir, name), m.remove(existing, asDir))
		})
	case choice == 5:
		mode := RenameMode(rng.IntN(3))
		return s.inDir(existing, func(fromDir Ino, from string) error {
			return s.inDir(fresh, func(toDir Ino, to string) error {
				return agree(fs.Rename(fromDir, from, toDir, to, mode), m.rename(existing, fresh, mode))
			})
		})
	case choice < 9:
		return s.compare(existing)
	}
	attr, err := s.resolve(existing)
	switch {
	case err != nil:
		return err
	case !m.node(existing).isFile() || rng.IntN(8) == 0:
		value := s.text(800)
		m.update(existing, func(n *modelNode) { n.xattr = value })
		return fs.SetXattr(attr.Ino, modelXattr, []byte(value), XattrAny)
	case rng.IntN(8) == 0 && !m.exists(fresh):
		m.paths[fresh] = m.paths[existing]
		return s.inDir(fresh, func(dir Ino, name string) error {
			_, err := fs.Link(attr.Ino, dir, name)
			return err
		})
	}
	return s.withFile(existing, func(f vfs.File) error { return s.editFile(existing, f) })
}

// agree fails unless a call has had the model's outcome.
func agree(got, want error) error {
	if errors.Is(got, want) {
		return nil
	}
	return errors.Join(errors.New("the model's outcome is "+fmt.Sprint(want)), got)
}

func (s modelStep) pick(match func(path string) bool) string {
	paths := slices.DeleteFunc(slices.Sorted(maps.Keys(s.paths)), func(p string) bool {
		return len(path.Base(p)) > 1 || !match(p)
	})
	return paths[s.rng.IntN(len(paths))]
}

func (s modelStep) text(longest int) string {
	word := fmt.Sprint(s.rng.Uint32())
	return strings.Repeat(word, 1+s.rng.IntN(longest/10))
}

func (s modelStep) resolve(p string) (Attr, error) {
	if p == "" {
		return s.fs.Stat(Root)
	}
	var attr Attr
	err := s.inDir(p, func(dir Ino, name string) (err error) {
		attr, err = s.fs.Lookup(dir, name)
		return err
	})
	return attr, err
}

func (s modelStep) inDir(p string, do func(dir Ino, name string) error) error {
	slash := strings.LastIndex(p, "/")
	dir, err := s.resolve(p[:slash])
	if err != nil {
		return fmt.Errorf("look up the folder of %s: %w", p, err)
	}
	return do(dir.Ino, p[slash+1:])
}

func (s modelStep) withFile(p string, use func(vfs.File) error) error {
	attr, err := s.resolve(p)
	if err != nil {
		return err
	}
	f, err := s.fs.Open(attr.Ino, true)
	if err != nil {
		return err
	}
	return errors.Join(use(f), f.Close())
}

func (s modelStep) make(p string) error {
	n := modelNode{mode: []uint32{syscall.S_IFREG, syscall.S_IFREG, syscall.S_IFDIR, syscall.S_IFLNK}[s.rng.IntN(4)]}
	if n.mode == syscall.S_IFLNK {
		n.data = s.text(800)
	}
	n.mode |= 0o640
	return s.inDir(p, func(dir Ino, name string) error {
		_, err := s.fs.Make(dir, name, Spec{Mode: n.mode, Target: n.data})
		return agree(err, s.add(p, n))
	})
}

func (s modelStep) editFile(p string, f vfs.File) error {
	size, offset := len(s.node(p).data), s.rng.IntN(60_000)
	switch source := s.pick(func(p string) bool { return s.node(p).isFile() }); s.rng.IntN(8) {
	case 0:
		s.truncate(p, offset)
		_, err := f.SetAttr(AttrChange{Size: new(int64(offset))})
		return err
	case 1:
		n := 1 + s.rng.IntN(9000)
		if offset < size {
			s.write(p, offset, zeros(min(n, size-offset)))
		}
		return f.Punch(int64(offset), int64(n))
	case 2:
		if s.paths[source] == s.paths[p] || s.node(source).data == "" {
			return nil
		}
		s.write(p, offset, s.node(source).data)
		return s.withFile(source, func(from vfs.File) error {
			_, err := s.fs.Copy(f, int64(offset), from, 0, 1<<30)
			return err
		})
	case 3, 4:
		data := s.text(3000)
		s.write(p, size, data)
		return f.Write([]byte(data), 0, WriteOptions{Append: true})
	}
	data := s.text(40_000)
	s.write(p, offset, data)
	return f.Write([]byte(data), int64(offset), WriteOptions{})
}

// compare reads one path through the client.
func (s modelStep) compare(p string) error {
	attr, err := s.resolve(p)
	if err != nil {
		return err
	}
	xattr, err := s.fs.Xattr(attr.Ino, modelXattr)
	if err != nil && !errors.Is(err, ErrNoXattr) {
		return err
	}
	got := modelNode{mode: attr.Mode, xattr: string(xattr)}
	switch {
	case got.isFile():
		err = s.withFile(p, func(f vfs.File) error {
			data, err := io.ReadAll(io.NewSectionReader(f, 0, attr.Size+1))
			got.data = string(data)
			return err
		})
	case got.isDir():
		err = s.compareListing(p, attr.Ino)
	default:
		got.data, err = s.fs.Readlink(attr.Ino)
	}
	if err == nil && got != s.node(p) {
		return fmt.Errorf("the client has %s, and the model %s", describeNode(p, got, 0), describeNode(p, s.node(p), 0))
	}
	return err
}

func (s modelStep) compareListing(p string, dir Ino) error {
	page, err := s.fs.ReadDirPage(dir, 0, 100, true)
	if err != nil {
		return err
	}
	children := 0
	for child := range s.paths {
		if path.Dir(child) == p {
			children++
		}
	}
	isExtra := func(e DirEntry) bool { return !s.exists(p + "/" + e.Name) }
	if len(page.Entries) != children || slices.ContainsFunc(page.Entries, isExtra) {
		return fmt.Errorf("%s lists %v, and the model has %d names there", p, page.Entries, children)
	}
	return nil
}
