package project

import (
	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/project/gitfiles"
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

// scope is what applies to the names in one directory.
type scope struct {
	read        *readTotals
	repository  *repository  // the innermost one, or nil
	patterns    *patternFile // the innermost one, or nil
	unmergeable *patternFile // the same, of .gitattributes
	buildFiles  []*buildFile // the innermost first
	allIgnored  bool
	inGitDir    bool // The directory is a .git, or is in one.
}

// readTotals count what has been read from one state.
type readTotals struct{ patternBytes, patterns, trackedPaths, buildBytes int }

type repository struct {
	top    string
	gitDir advice.Node
	index  *gitfiles.Index // nil until it is needed
}

type patternFile struct {
	gitfiles.Patterns
	dir     string
	outer   *patternFile
	inScope int // the number of patterns in this file and the outer ones
}

// NewScope is part of advice.Advisor.
func (Advisor) NewScope() advice.Scope { return scope{read: &readTotals{}} }

func (s scope) Ignores(path string, isDir bool) bool {
	return s.allIgnored || s.patterns.matches(path, isDir)
}

func (s scope) IsUnmergeable(path string) bool { return s.unmergeable.matches(path, false) }

// matches asks the innermost file that has a pattern for a path.
func (f *patternFile) matches(path string, isDir bool) bool {
	for file := f; file != nil; file = file.outer {
		if holds, matched := file.Match(relativeTo(file.dir, path), isDir); matched {
			return holds
		}
	}
	return false
}

// relativeTo removes a directory's path from the start of a path below it.
func relativeTo(dir, path string) string {
	if dir == "." {
		return path
	}
	return path[len(dir)+1:]
}

func (s scope) Enter(dir advice.Node, path string) advice.Scope {
	if s.inGitDir || lastName(path) == gitDirName {
		return scope{read: s.read, inGitDir: true}
	}
	if path != "." {
		s.allIgnored = s.Ignores(path, true)
	}
	if gitDir := dir.Find(gitDirName); gitDir.Exists() { // No outer pattern applies in a repository.
		s = scope{read: s.read, buildFiles: s.buildFiles, repository: &repository{top: path, gitDir: gitDir}}
		s.patterns = s.read.add(nil, gitDir.Find("info/exclude"), path, gitfiles.ParsePatterns)
	}
	s.buildFiles = withBuildFiles(s.buildFiles, dir, path)
	s.unmergeable = s.read.add(s.unmergeable, dir.Find(".gitattributes"), path, gitfiles.ParseUnmergeable)
	if !s.allIgnored {
		s.patterns = s.read.add(s.patterns, dir.Find(".gitignore"), path, gitfiles.ParsePatterns)
	}
	return s
}

// add returns a directory's file of patterns, within some outer ones. If that file cannot be read, it returns those.
func (t *readTotals) add(
	outer *patternFile, file advice.Node, dir string, parse func(string) gitfiles.Patterns,
) *patternFile {
	limit := int64(min(maxPatternFileBytes, maxPatternBytes-t.patternBytes))
	if !file.IsFile() || file.Size > limit {
		return outer
	}
	t.patternBytes += int(file.Size)
	added := &patternFile{Patterns: parse(file.Text(limit)), dir: dir, outer: outer}
	added.inScope = len(added.Patterns)
	if outer != nil {
		added.inScope += outer.inScope
	}
	if added.inScope > maxPatternsInScope || t.patterns+len(added.Patterns) > maxPatterns {
		return outer
	}
	t.patterns += len(added.Patterns)
	return added
}

func (s scope) Tracks(path string) bool {
	repo := s.repository
	if repo == nil {
		return false
	}
	if repo.index == nil {
		repo.index = new(gitfiles.ReadIndex(repo.gitDir.Find("index").Open(), maxTrackedPaths-s.read.trackedPaths))
		s.read.trackedPaths += repo.index.Len()
	}
	name := relativeTo(repo.top, path)
	return repo.index.Has(name) || repo.index.HasUnder(name)
}
