package project

import (
	"io"
	"io/fs"
	"path"
	"regexp"
	"strings"

	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/project/buildfiles"
)

// This file finds the part that a file has in a build, from the build files in its directory and in those above it.

// These bound what build files can cost. One that would pass a limit counts as having rules that are not understood.
const (
	maxBuildFileBytes    = 1 << 20
	maxBuildBytes        = 4 << 20 // in all files
	maxBuildFilesInScope = 16
)

const ninjaFile = "build.ninja"

// makefileNames are in the order in which make looks for them.
var makefileNames = []string{"GNUmakefile", "makefile", "Makefile"}

// buildFile is a makefile or a ninja file.
type buildFile struct {
	dir           advice.Node
	dirPath, name string
	rules         *buildfiles.Rules // nil until they are needed
}

// withBuildFiles puts a directory's build files before those of the directories above it.
func withBuildFiles(outer []*buildFile, dir advice.Node, dirPath string) []*buildFile {
	var own []*buildFile
	for _, name := range makefileNames {
		if own == nil && dir.Has(name) {
			own = append(own, &buildFile{dir: dir, dirPath: dirPath, name: name})
		}
	}
	if dir.Has(ninjaFile) {
		own = append(own, &buildFile{dir: dir, dirPath: dirPath, name: ninjaFile})
	}
	if own == nil {
		return outer
	}
	return append(own, outer[:min(len(outer), maxBuildFilesInScope-len(own))]...)
}

// has takes a path from the build file's directory. It asks no linked bucket, since a build has read its inputs.
func (f *buildFile) has(name string) bool {
	dir := f.dir
	for next := range strings.SplitSeq(name, "/") {
		if next == ".." || strings.Contains(next, "\x00") || !dir.Has(next) {
			return false
		}
		dir = dir.Find(next)
	}
	return true
}

func (f *buildFile) load(totals *readTotals) *buildfiles.Rules {
	if f.rules != nil {
		return f.rules
	}
	skipped := false
	read := func(name string) string {
		if !f.has(name) {
			skipped = skipped || !fs.ValidPath(name)
			return ""
		}
		file, limit := f.dir.Find(name), int64(min(maxBuildFileBytes, maxBuildBytes-totals.buildBytes))
		if !file.IsFile() || file.Size > limit {
			skipped = true
			return ""
		}
		totals.buildBytes += int(file.Size)
		return file.Text(limit)
	}
	if f.name == ninjaFile {
		f.rules = buildfiles.ParseNinja(read(f.name))
	} else {
		f.rules = buildfiles.ParseMakefile(read(f.name), read)
	}
	f.rules.Incomplete = f.rules.Incomplete || skipped
	return f.rules
}

func (s scope) HasBuild() bool { return len(s.buildFiles) > 0 }

func (s scope) PartOf(file advice.Node, name string) advice.Part {
	part, incomplete, hasMakefile := advice.NoPart, false, false
	for _, f := range s.buildFiles {
		rules := f.load(s.read)
		part = max(part, rules.PartOf(relativeTo(f.dirPath, name), f.has))
		incomplete, hasMakefile = incomplete || rules.Incomplete, hasMakefile || f.name != ninjaFile
	}
	switch {
	case part >= advice.Generated || !incomplete:
		return part
	case hasMakefile && path.Ext(name) == ".o":
		return advice.Remade
	case s.Ignores(name, false):
		return advice.NoPart
	case s.repository != nil && !s.Tracks(name), saysItIsGenerated(file):
		return advice.Generated
	}
	return advice.NoPart
}

var generatedNotice = regexp.MustCompile(`(?i)do not edit|@generated|auto-?generated|automatically generated`)

func saysItIsGenerated(file advice.Node) bool {
	header, _ := io.ReadAll(io.LimitReader(file.Open(), 512)) // The tree keeps the error.
	return generatedNotice.Match(header)
}
