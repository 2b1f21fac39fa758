package engine

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"slices"
	"strings"
	"syscall"
)

// modelFS is a file system as plainly as it can be written. It is keyed by path, and hard links
// share a number. Values are never changed in place, so a copy of the maps is a checkpoint.
type modelFS struct {
	block bool
	paths map[string]int
	nodes map[int]modelNode
}

type modelNode struct {
	mode  uint32
	data  string // a file's content, or a link's target
	xattr string
}

func (n modelNode) isDir() bool  { return n.mode&syscall.S_IFMT == syscall.S_IFDIR }
func (n modelNode) isFile() bool { return n.mode&syscall.S_IFMT == syscall.S_IFREG }

func newModelFS(blockSize int) *modelFS {
	m := &modelFS{paths: map[string]int{"": 0}, nodes: map[int]modelNode{0: {mode: syscall.S_IFDIR | 0o755}}}
	if m.block = blockSize > 0; m.block {
		m.paths["/"+ImageName], m.nodes[1] = 1, modelNode{mode: syscall.S_IFREG | 0o600, data: zeros(blockSize)}
	}
	return m
}

func zeros(n int) string { return strings.Repeat("\x00", max(n, 0)) }

func (m *modelFS) clone() *modelFS {
	return &modelFS{m.block, maps.Clone(m.paths), maps.Clone(m.nodes)}
}

func (m *modelFS) equal(o *modelFS) bool {
	return maps.Equal(m.paths, o.paths) && maps.Equal(m.nodes, o.nodes)
}

func (m *modelFS) node(path string) modelNode { return m.nodes[m.paths[path]] }

func (m *modelFS) exists(path string) bool {
	_, ok := m.paths[path]
	return ok
}

func (m *modelFS) update(path string, change func(*modelNode)) {
	n := m.node(path)
	change(&n)
	m.nodes[m.paths[path]] = n
}

func (m *modelFS) write(path string, offset int, p string) {
	m.update(path, func(n *modelNode) {
		n.data += zeros(offset + len(p) - len(n.data))
		n.data = n.data[:offset] + p + n.data[offset+len(p):]
	})
}

func (m *modelFS) truncate(path string, size int) {
	m.update(path, func(n *modelNode) { n.data = (n.data + zeros(size-len(n.data)))[:size] })
}

func (m *modelFS) add(path string, n modelNode) error {
	if m.exists(path) {
		return ErrExists
	}
	m.paths[path] = len(m.nodes)
	m.nodes[len(m.nodes)] = n
	return nil
}

func below(path, dir string) bool { return strings.HasPrefix(path, dir+"/") }

func (m *modelFS) remove(path string, asDir bool) error {
	switch isDir := m.node(path).isDir(); {
	case asDir && !isDir:
		return ErrNotDir
	case !asDir && isDir:
		return ErrIsDir
	case slices.ContainsFunc(slices.Collect(maps.Keys(m.paths)), func(p string) bool { return below(p, path) }):
		return ErrNotEmpty
	}
	delete(m.paths, path)
	return nil
}

func (m *modelFS) rename(from, to string, mode RenameMode) error {
	switch taken := m.exists(to); {
	case mode == RenameExchange && !taken:
		return ErrNotFound
	case mode == RenameNoReplace && taken:
		return ErrExists
	case taken && m.paths[from] == m.paths[to]:
		return nil
	case below(to, from) || mode == RenameExchange && below(from, to):
		return ErrInvalid
	case taken && mode == RenameReplace:
		if err := m.remove(to, m.node(from).isDir()); err != nil {
			return err
		}
	}
	moved := map[string]int{}
	for path, n := range m.paths {
		if path == from || below(path, from) {
			path = to + path[len(from):]
		} else if path == to || below(path, to) {
			path = from + path[len(to):]
		}
		moved[path] = n
	}
	m.paths = moved
	return nil
}

func describeNode(path string, n modelNode, links int) string {
	if n.isDir() {
		links = 0
	}
	sum := func(s string) uint32 { return crc32.ChecksumIEEE([]byte(s)) }
	return fmt.Sprintf(
		"%s mode %o links %d data %d:%08x xattr %08x",
		path,
		n.mode,
		links,
		len(n.data),
		sum(n.data),
		sum(n.xattr),
	)
}

// describe gives a line for each path.
func (m *modelFS) describe(prefix string) (lines []string) {
	links := map[int]int{}
	for _, n := range m.paths {
		links[n]++
	}
	for path, n := range m.paths {
		lines = append(lines, describeNode(prefix+path, m.nodes[n], links[n]))
	}
	return lines
}

const modelXattr = "user.note"

// describeFiles gives the same lines for a real file system.
func describeFiles(s *Files, path string, ino Ino) (lines []string, err error) {
	attr, err := s.Stat(ino)
	if err != nil {
		return nil, err
	}
	xattr, err := s.Xattr(ino, modelXattr)
	if errors.Is(err, ErrNoXattr) {
		err = nil
	}
	n := modelNode{mode: attr.Mode, xattr: string(xattr)}
	switch {
	case err != nil:
	case n.isDir():
		lines, err = describeDir(s, path, ino)
	case n.isFile():
		n.data, err = readWhole(s, attr)
	default:
		n.data, err = s.Readlink(ino)
	}
	return append(lines, describeNode(path, n, int(attr.Links))), err
}

func describeDir(s *Files, path string, dir Ino) (lines []string, err error) {
	for cookie := Cookie(0); ; {
		entries, err := s.ReadDir(dir, cookie, 3)
		if len(entries) == 0 {
			return lines, err
		}
		for _, e := range entries {
			more, err := describeFiles(s, path+"/"+e.Name, e.Ino)
			if err != nil {
				return nil, err
			}
			lines, cookie = append(lines, more...), e.Cookie
		}
	}
}

func readWhole(s *Files, attr Attr) (string, error) {
	f, err := s.Open(attr.Ino, false)
	if err != nil {
		return "", err
	}
	data, err := io.ReadAll(io.NewSectionReader(f, 0, attr.Size+1))
	return string(data), errors.Join(err, f.Close())
}
