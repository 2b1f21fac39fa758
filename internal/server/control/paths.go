package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/engine"
)

// This file finds what a request's path leads to.

// cleanPath returns a path relative to the disk's root. It ignores leading and repeated slashes, and refuses "..".
func cleanPath(raw []byte) (string, error) {
	if slices.Contains(strings.Split(string(raw), "/"), "..") {
		return "", fmt.Errorf("%w: the path %.200q has '..' in it", engine.ErrInvalid, raw)
	}
	return path.Clean("/" + string(raw))[1:], nil
}

func pathError(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%.200q: %w", cmp.Or(name, "/"), err)
}

func openFrozen(ctx context.Context, a *engine.Access, ref engine.Ref) (*engine.Files, error) {
	return a.OpenFiles(ctx, ref, engine.OpenOptions{Frozen: true, Holder: "a read through the API"})
}

// maxLinks is how many symbolic links one path may lead through, as in Linux.
const maxLinks = 40

// target is where a path leads. Its Attr is zero if nothing is there yet.
type target struct {
	engine.Attr
	path string // with no symbolic link in it
}

// resolve follows a clean path, and the symbolic links in it. An absolute link may lead through the disk's mount point.
// Any other starts at the disk's root, and must lead to something that exists there. Otherwise it was meant for the
// machine that the disk is mounted on.
func resolve(ctx context.Context, ref engine.Ref, files *engine.Files, name string) (target, error) {
	root, err := files.Stat(engine.Root)
	if err != nil {
		return target{}, err
	}
	walked, rest, links := []target{{Attr: root}}, strings.Split(name, "/"), 0
	absolute, ownNames := "", 0 // the last absolute link's target, and how many names come after that target's
	for len(rest) > 0 {
		at, next := walked[len(walked)-1], rest[0]
		rest = rest[1:]
		switch {
		case next == "" || next == ".":
			continue
		case next == ".." && len(walked) == 1:
			return target{}, fmt.Errorf("%w: a symbolic link leads out of the disk", engine.ErrInvalid)
		case next == "..":
			walked = walked[:len(walked)-1]
			continue
		}
		attr, err := files.Lookup(at.Ino, next)
		switch missing := errors.Is(err, engine.ErrNotFound); {
		case missing && absolute != "" && len(rest) >= ownNames:
			return target{}, fmt.Errorf("%w: a symbolic link leads to %.200q, which is not on the disk",
				engine.ErrInvalid, absolute)
		case missing && !slices.Contains(rest, ".."):
			return target{path: path.Join(at.path, next, path.Join(rest...))}, nil
		case err != nil:
			return target{}, err
		case attr.Type() != syscall.S_IFLNK:
			walked = append(walked, target{attr, path.Join(at.path, next)})
			continue
		}
		links++
		if links > maxLinks {
			return target{}, fmt.Errorf("%w: the path has a loop of symbolic links", engine.ErrInvalid)
		}
		link, err := files.Readlink(attr.Ino)
		if err != nil {
			return target{}, err
		}
		if path.IsAbs(link) {
			walked, absolute, ownNames = walked[:1], link, len(rest)
			if below, found := belowMountPoint(ctx, ref, link); found {
				link, absolute = below, ""
			}
		}
		rest = append(strings.Split(link, "/"), rest...)
	}
	return walked[len(walked)-1], nil
}

// filesSource is a frozen session as an advice.Source. Its reads fail once ctx has ended.
type filesSource struct {
	ctx   context.Context
	files *engine.Files
}

func (s filesSource) Lookup(dir engine.Ino, name string, _ bool) (engine.Attr, error) {
	if err := s.ctx.Err(); err != nil {
		return engine.Attr{}, err
	}
	return s.files.Lookup(dir, name)
}

func (s filesSource) Names(dir engine.Ino, limit int) (names []string, _ error) {
	const pageSize = 1024
	for after := engine.Cookie(0); len(names) < limit; {
		entries, err := s.files.ReadDir(dir, after, min(pageSize, limit-len(names)))
		if err := cmp.Or(err, s.ctx.Err()); err != nil || len(entries) == 0 {
			return names, err
		}
		for _, e := range entries {
			names, after = append(names, e.Name), e.Cookie
		}
	}
	return names, nil
}

func (s filesSource) Readlink(link engine.Ino) (string, error) { return s.files.Readlink(link) }

func (s filesSource) ReadFile(file engine.Ino, p []byte, offset int64) error {
	f, err := s.files.Open(file, false)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = f.ReadAt(p, offset)
	return cmp.Or(err, s.ctx.Err())
}
