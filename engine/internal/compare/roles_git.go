package compare

import (
	"errors"
	"io"
	"syscall"

	"github.com/coppicefs/coppice/engine/internal/gitfiles"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file finds what git would ignore and track in a state. A .gitignore file counts even outside a repository.

// These bound the time and the memory that git's files can cost. A file of patterns that would pass a limit is skipped.
const (
	maxPatternsInScope  = 4096
	maxPatternFileBytes = 256 << 10
	maxPatternBytes     = 2 << 20 // in all files
	maxPatterns         = 1 << 17 // in all files
	maxTrackedPaths     = 1 << 20 // in all repositories
)

// gitScope is what applies to the names in one directory.
type gitScope struct {
	repository *repository  // the innermost one, or nil
	patterns   *patternFile // the innermost one, or nil
	allIgnored bool
	inGitDir   bool // The directory is a .git, or is in one.
}

type repository struct {
	top    *Path
	gitDir filesys.Attr
	index  *gitfiles.Index // nil until it is needed
}

type patternFile struct {
	gitfiles.Patterns
	dir     *Path
	outer   *patternFile
	inScope int // the number of patterns in this file and the outer ones
}

// ignores reports whether the patterns ignore a path in the scope's directory.
func (s gitScope) ignores(at *Path, isDir bool) bool {
	if s.allIgnored || s.patterns == nil || at.length > gitfiles.MaxPathBytes {
		return s.allIgnored
	}
	whole := at.String()
	for file := s.patterns; file != nil; file = file.outer {
		ignored, matched := file.Match(relativeTo(file.dir, whole), isDir)
		if matched {
			return ignored
		}
	}
	return false
}

// relativeTo removes a directory's path from the start of a path below it.
func relativeTo(dir *Path, whole string) string {
	if dir == nil {
		return whole
	}
	return whole[dir.length+1:]
}

// gitReader reads git's files from one state.
type gitReader struct {
	state *State

	patternBytes, patterns, trackedPaths int // what it has read so far
}

// enter returns the scope of a directory, given that of its parent.
func (g *gitReader) enter(parent gitScope, dir ino, at *Path) (scope gitScope, err error) {
	if parent.inGitDir || at != nil && at.name == ".git" {
		return gitScope{inGitDir: true}, nil
	}
	scope = parent
	if at != nil {
		if at.length > gitfiles.MaxPathBytes {
			return scope, nil
		}
		scope.allIgnored = parent.ignores(at, true)
	}
	gitDir, err := g.find(dir, ".git")
	if err != nil {
		return scope, err
	}
	if gitDir.Ino != 0 { // No outer pattern applies in a repository.
		scope = gitScope{repository: &repository{top: at, gitDir: gitDir}}
		if err := g.addPatterns(&scope, dir, at, ".git", "info", "exclude"); err != nil {
			return scope, err
		}
	}
	err = g.addPatterns(&scope, dir, at, ".gitignore")
	return scope, err
}

// addPatterns adds to a directory's scope the file that some names lead to from there, if it exists.
func (g *gitReader) addPatterns(scope *gitScope, dir ino, at *Path, names ...string) error {
	if scope.allIgnored {
		return nil
	}
	file, err := g.find(dir, names...)
	if err != nil || file.Type() != syscall.S_IFREG {
		return err
	}
	if file.Size > int64(min(maxPatternFileBytes, maxPatternBytes-g.patternBytes)) {
		return nil
	}
	g.patternBytes += int(file.Size)
	text, err := io.ReadAll(&fileReader{state: g.state, file: file})
	if err != nil {
		return err
	}
	added := &patternFile{Patterns: gitfiles.ParsePatterns(string(text)), dir: at, outer: scope.patterns}
	added.inScope = len(added.Patterns)
	if added.outer != nil {
		added.inScope += added.outer.inScope
	}
	if added.inScope <= maxPatternsInScope && g.patterns+len(added.Patterns) <= maxPatterns {
		g.patterns += len(added.Patterns)
		scope.patterns = added
	}
	return nil
}

// tracks reports whether a path in the scope's directory is in its repository's index.
func (g *gitReader) tracks(scope gitScope, at *Path) (bool, error) {
	repo := scope.repository
	if repo == nil || !repo.gitDir.IsDir() || at.length > gitfiles.MaxPathBytes {
		return false, nil
	}
	if repo.index == nil {
		file, err := g.find(repo.gitDir.Ino, "index")
		if err != nil || file.Type() != syscall.S_IFREG {
			return false, err
		}
		content := &fileReader{state: g.state, file: file}
		index := gitfiles.ReadIndex(content, maxTrackedPaths-g.trackedPaths)
		if content.err != nil {
			return false, content.err
		}
		repo.index = &index
		g.trackedPaths += index.Len()
	}
	return repo.index.Has(relativeTo(repo.top, at.String())), nil
}

// find follows names from a directory. It returns zero attributes if they lead nowhere.
func (g *gitReader) find(dir ino, names ...string) (found filesys.Attr, err error) {
	for i, name := range names {
		if i > 0 && !found.IsDir() {
			return filesys.Attr{}, nil
		}
		found, err = get(g.state, func(v filesys.View) (filesys.Attr, error) { return v.Lookup(dir, name) })
		if errors.Is(err, errs.ErrNotFound) {
			return filesys.Attr{}, nil
		}
		if err != nil {
			return found, err
		}
		dir = found.Ino
	}
	return found, nil
}

// fileReader reads a state's file from its start, and keeps the error of a read that fails.
type fileReader struct {
	state  *State
	file   filesys.Attr
	offset int64
	err    error
}

func (r *fileReader) Read(p []byte) (int, error) {
	if r.offset == r.file.Size {
		return 0, io.EOF
	}
	p = p[:min(int64(len(p)), r.file.Size-r.offset)]
	err := r.state.ReadFile(r.file.Ino, p, r.offset)
	if errors.Is(err, errs.ErrStale) { // A linked bucket no longer has the object, which need not stop a merge.
		return 0, io.EOF
	}
	if err != nil {
		r.err = err
		return 0, err
	}
	r.offset += int64(len(p))
	return len(p), nil
}
