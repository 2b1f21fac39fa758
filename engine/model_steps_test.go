package engine

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"syscall"
)

// A step changes the model and returns what the engine should say, then is tried on the engine.
type step struct {
	name string
	disk string // the disk whose sync makes it durable; empty if it is durable by itself
	want error
	run  func() error
}

func pick[T any](h *modelRun, from []T) T { return from[h.rng.IntN(len(from))] }

func (h *modelRun) text(n int) string {
	b := make([]byte, n)
	for i, salt := 0, h.rng.Uint32(); i < n; i++ {
		b[i] = byte(salt>>(i%24)) + byte(i>>8) | 1
	}
	return string(b)
}

func (h *modelRun) size(limit int) int { return 1 + h.rng.IntN(max(1, limit>>h.rng.IntN(10))) }

func (h *modelRun) refs(keep func(Ref) bool) []Ref {
	refs := slices.SortedFunc(maps.Keys(h.model), func(a, b Ref) int { return strings.Compare(a.String(), b.String()) })
	return slices.DeleteFunc(refs, func(r Ref) bool { return !keep(r) })
}

func isDisk(r Ref) bool { return r.Checkpoint == "" }

func (h *modelRun) freshName() string {
	h.names++
	return fmt.Sprint("n", h.names)
}

// catalogStep is a create, checkpoint, branch, rollback, resize or remove.
func (h *modelRun) catalogStep() step {
	ctx, e, name := context.Background(), h.e, h.freshName()
	disks := h.refs(isDisk)
	if len(disks) == 0 || len(disks) < 3 && h.rng.IntN(4) == 0 {
		opts := pick(h, []CreateOptions{{}, {}, {Kind: KindBlock, Size: 100_000}})
		h.model[Ref{Disk: name}] = newModelFS(int(opts.Size))
		return step{name: "create", run: func() error { return second(e.Create(ctx, name, opts)) }}
	}
	disk, ref := pick(h, disks), pick(h, h.refs(func(Ref) bool { return true }))
	// An automatic checkpoint is named for its id, which is the next one.
	automatic := func(prefix string) Ref {
		return Ref{Disk: ref.Disk, Checkpoint: fmt.Sprint(prefix, e.catalog.LastID()+1)}
	}
	var s step
	switch choice := h.rng.IntN(8); {
	case len(h.model) > 8 || choice == 0:
		maps.DeleteFunc(h.model, func(r Ref, _ *modelFS) bool { return r == ref || isDisk(ref) && r.Disk == ref.Disk })
		s.name, s.run = "remove", func() error { return e.Remove(ctx, ref, RemoveOptions{Force: true}) }
	case choice <= 2:
		if h.model[Ref{Disk: name}] = h.model[ref]; isDisk(ref) {
			h.model[automatic("branch-")] = h.model[ref]
		}
		s.name, s.run = "branch", func() error { return second(e.Branch(ctx, ref, name)) }
	case choice <= 5 && !isDisk(ref):
		disk = Ref{Disk: ref.Disk}
		h.model[automatic("before-rollback-")], h.model[disk] = h.model[disk], h.model[ref]
		s.name, s.run = "rollback", func() error { return second(e.Rollback(ctx, ref, RollbackOptions{})) }
	case choice == 6 && h.model[disk].block:
		size := h.size(150_000)
		h.edit(disk).truncate("/"+ImageName, size)
		s.name, s.run = "resize", func() error {
			return second(e.Resize(ctx, disk.Disk, int64(size), ResizeOptions{Shrink: true}))
		}
	default:
		h.model[Ref{Disk: disk.Disk, Checkpoint: name}] = h.model[disk]
		s.name, s.run = "checkpoint", func() error {
			return second(e.Checkpoint(ctx, disk.Disk, CheckpointOptions{Name: name}))
		}
	}
	return s
}

func second[T any](_ T, err error) error { return err }

// edit gives a disk a model of its own to change.
func (h *modelRun) edit(disk Ref) *modelFS {
	h.model[disk] = h.model[disk].clone()
	return h.model[disk]
}

func (h *modelRun) paths(m *modelFS, keep func(modelNode) bool) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m.paths)), func(p string) bool { return !keep(m.node(p)) })
}

// onPaths returns a function that looks paths up in a new session and passes on their inodes.
func (h *modelRun) onPaths(disk Ref, use func(*Files, []Ino) error, paths ...string) func() error {
	return func() error {
		s, err := h.e.OpenFiles(context.Background(), disk, OpenOptions{})
		if err != nil {
			return err
		}
		inos := make([]Ino, len(paths))
		for i := 0; i < len(paths) && err == nil; i++ {
			var attr Attr
			attr, err = s.Resolve(paths[i])
			inos[i] = attr.Ino
		}
		if err == nil {
			err = use(s, inos)
		}
		return errors.Join(err, s.Close())
	}
}

// nameStep changes a directory or an inode's attributes.
func (h *modelRun) nameStep(disk Ref) step {
	m := h.edit(disk)
	dir, name := pick(
		h,
		h.paths(m, modelNode.isDir),
	), pick(
		h,
		[]string{"a", "b", "c", "\xff\n", strings.Repeat("d", 255)},
	)
	fresh, old := dir+"/"+name, pick(h, h.paths(m, func(modelNode) bool { return true }))
	oldDir, oldName := path.Split(old)
	s := step{disk: disk.Disk}
	var use func(s *Files, dir, oldDir, old Ino) error
	switch choice := h.rng.IntN(12); {
	case choice < 4 || old == "":
		n := pick(h, []modelNode{
			{mode: syscall.S_IFREG | 0o644}, {mode: syscall.S_IFREG | 0o600}, {mode: syscall.S_IFDIR | 0o700},
			{mode: syscall.S_IFLNK | 0o777, data: strings.Repeat("t", h.size(4000))},
		})
		s.name, s.want = "make", m.add(fresh, n)
		use = func(s *Files, dir, _, _ Ino) error {
			return second(s.Make(dir, name, Spec{Mode: n.mode, Target: n.data}))
		}
	case choice < 7:
		mode := RenameMode(h.rng.IntN(3))
		s.name, s.want = "rename", m.rename(old, fresh, mode)
		use = func(s *Files, dir, oldDir, _ Ino) error { return s.Rename(oldDir, oldName, dir, name, mode) }
	case choice == 7 && !m.node(old).isDir() && !m.exists(fresh):
		s.name, m.paths[fresh] = "link", m.paths[old]
		use = func(s *Files, dir, _, old Ino) error { return second(s.Link(old, dir, name)) }
	case choice == 8:
		value := h.text(h.size(9000))
		m.update(old, func(n *modelNode) { n.xattr = value })
		s.name = "setxattr"
		use = func(s *Files, _, _, old Ino) error { return s.SetXattr(old, modelXattr, []byte(value), XattrAny) }
	case choice == 9:
		s.name, s.want = "rmdir", m.remove(old, true)
		use = func(s *Files, _, oldDir, _ Ino) error { return s.Rmdir(oldDir, oldName) }
	default:
		s.name, s.want = "unlink", m.remove(old, false)
		use = func(s *Files, _, oldDir, old Ino) error {
			_, _ = s.Open(old, false) // if it is a file, it becomes an orphan for the next sweep
			return s.Unlink(oldDir, oldName)
		}
	}
	s.run = h.onPaths(
		disk,
		func(s *Files, inos []Ino) error { return use(s, inos[0], inos[1], inos[2]) },
		dir,
		oldDir,
		old,
	)
	return s
}

// contentStep changes a file's bytes. A small step is a short write near the last one.
func (h *modelRun) contentStep(disk Ref, small bool) step {
	m := h.edit(disk)
	files := h.paths(m, modelNode.isFile)
	if len(files) == 0 {
		return h.nameStep(disk)
	}
	file, source := pick(h, files), pick(h, files)
	size := len(m.node(file).data)
	offset, n, choice := h.rng.IntN(min(size+5000, 150_000)), h.size(70_000), h.rng.IntN(10)
	if small {
		file, source, size = files[0], files[0], len(m.node(files[0]).data)
		offset, n, choice = h.cursor%100_000, 1+h.rng.IntN(300), 9
		h.cursor += n
	}
	if m.block {
		offset %= size
		n = min(n, size-offset)
	}
	at, length := int64(offset), int64(n)
	s := step{disk: disk.Disk}
	var use func(f, source *File) error
	switch from := h.rng.IntN(1 + len(m.node(source).data)); {
	case choice == 0 && !m.block:
		m.truncate(file, offset)
		s.name, use = "truncate", func(f, _ *File) error { return second(f.SetAttr(AttrChange{Size: &at})) }
	case choice == 1:
		m.write(file, min(offset, size), zeros(min(n, size-offset)))
		s.name, use = "punch", func(f, _ *File) error { return f.Punch(at, length) }
	case choice == 2:
		m.write(file, offset, zeros(n))
		s.name, use = "zero", func(f, _ *File) error { return f.Allocate(at, length, AllocateOptions{Zero: true}) }
	case choice == 3:
		m.truncate(file, max(size, offset+n))
		s.name, use = "allocate", func(f, _ *File) error { return f.Allocate(at, length, AllocateOptions{}) }
	case choice <= 5 && from < len(m.node(source).data) && (m.paths[file] != m.paths[source] || from+n <= offset):
		data := m.node(source).data[from:]
		m.write(file, offset, data[:min(n, len(data))])
		s.name, use = "copy", func(f, source *File) error { return second(f.CopyFrom(source, int64(from), at, length)) }
	default:
		data := h.text(n)
		m.write(file, offset, data)
		s.name, use = "write", func(f, _ *File) error { return second(f.WriteAt([]byte(data), at)) }
	}
	s.run = h.onPaths(disk, func(s *Files, inos []Ino) error {
		f, err := s.Open(inos[0], true)
		source, sourceErr := s.Open(inos[1], false)
		if err = errors.Join(err, sourceErr); err != nil {
			return err
		}
		return use(f, source)
	}, file, source)
	return s
}
