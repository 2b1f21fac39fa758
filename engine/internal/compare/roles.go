package compare

import (
	"bytes"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// role is the part that a file seems to have in a build. It decides the time that a merge gives the file.
type role uint8

const (
	sourceFile       role = iota // nothing marks it as output
	generatedFile                // a build may have written it, but may not write it again
	libraryFile                  // it may have been built here, or be a prebuilt input
	programFile                  // it is any other compiled file
	ignoredFile                  // version control ignores it
	intermediateFile             // it is in a cache directory, or is an object file that no makefile covers
	remadeFile                   // it is not tracked, and make is sure to write it again
)

// cacheTag marks a directory of files that can be made again, such as cargo's target. See bford.info/cachedir.
const cacheTag = "CACHEDIR.TAG"

var (
	libraryExtensions = []string{".a", ".dll", ".dylib", ".jar", ".rlib", ".so"}
	programExtensions = []string{".class", ".exe", ".gch", ".lo", ".pch", ".pyc", ".wasm"}
	// programHeaders begin ELF and 64-bit Mach-O programs.
	programHeaders = [][]byte{[]byte("\x7fELF"), []byte("\xcf\xfa\xed\xfe")}
)

// maxKnownDirs bounds a roleFinder's memory.
const maxKnownDirs = 1 << 16

// roleFinder finds the roles of one state's files.
type roleFinder struct {
	state   *State
	advisor advice.Advisor
	// namesOnly keeps it from reading any file's bytes, even those that the advisor would.
	namesOnly bool

	dirs map[ino]*dirRoles
}

// dirRoles is what a directory, with those above it, says about the files in it.
type dirRoles struct {
	path    *Path
	inCache bool
	scope   advice.Scope // nil if version control is not asked
}

func (f *roleFinder) roleOf(file filesys.Attr, at filesys.Dentry) (role, error) {
	f.makeRoom()
	dir, err := f.dirRoles(at.Dir)
	if err != nil {
		return sourceFile, err
	}
	filePath := dir.path.join(at.Name)
	apparent, err := f.apparentRole(file, dir, filePath)
	if err != nil || !dir.hasScopeFor(filePath) {
		return apparent, err
	}
	part := advice.NoPart
	if !dir.inCache && dir.scope.HasBuild() {
		part = dir.scope.PartOf(f.state.Tree().Node(file), filePath.String())
	}
	role := apparent.given(part)
	if role != sourceFile && dir.scope.Tracks(filePath.String()) {
		role = sourceFile.given(min(part, advice.Generated))
	}
	return role, f.state.Tree().Err()
}

// given corrects a role by what the build files say.
func (r role) given(part advice.Part) role {
	switch {
	case part == advice.Input:
		return sourceFile
	case part == advice.Remade:
		return remadeFile
	case part == advice.Generated && (r == sourceFile || r == ignoredFile):
		return generatedFile
	}
	return r
}

func (f *roleFinder) makeRoom() {
	if f.dirs == nil || len(f.dirs) > maxKnownDirs {
		f.dirs = map[ino]*dirRoles{}
	}
}

// scopeOf returns the scope that a name is in, or nil if it has none, and the name's path.
func (f *roleFinder) scopeOf(at filesys.Dentry) (advice.Scope, string, error) {
	f.makeRoom()
	dir, err := f.dirRoles(at.Dir)
	if err != nil || !dir.hasScopeFor(dir.path.join(at.Name)) {
		return nil, "", err
	}
	return dir.scope, dir.path.join(at.Name).String(), nil
}

// ignores reports whether version control leaves a file out.
func (f *roleFinder) ignores(at filesys.Dentry) (bool, error) {
	scope, name, err := f.scopeOf(at)
	if scope == nil || err != nil {
		return false, err
	}
	return scope.Ignores(name, false) && !scope.Tracks(name), f.state.Tree().Err()
}

func (d *dirRoles) hasScopeFor(at *Path) bool {
	return d.scope != nil && (at == nil || at.length <= advice.MaxPath)
}

// apparentRole goes by a file's name and first bytes, and by the patterns that version control ignores.
func (f *roleFinder) apparentRole(file filesys.Attr, dir *dirRoles, at *Path) (role, error) {
	extension := path.Ext(at.name)
	switch {
	case dir.inCache || extension == ".o":
		return intermediateFile, nil
	case dir.hasScopeFor(at) && dir.scope.Ignores(at.String(), false):
		return ignoredFile, nil
	case slices.Contains(libraryExtensions, extension) || isVersionedLibrary(at.name):
		return libraryFile, nil
	case slices.Contains(programExtensions, extension):
		return programFile, nil
	case f.namesOnly:
		return sourceFile, nil
	}
	isProgram, err := f.state.hasProgramHeader(file)
	if err != nil || !isProgram {
		return sourceFile, err
	}
	return programFile, nil
}

// isVersionedLibrary is true of a name such as libz.so.1.3.
func isVersionedLibrary(name string) bool {
	return strings.HasSuffix(strings.TrimRight(name, ".0123456789"), ".so")
}

func (s *State) hasProgramHeader(file filesys.Attr) (bool, error) {
	header := make([]byte, 4)
	if file.Type() != syscall.S_IFREG || file.Mode&0o111 == 0 || file.Size < int64(len(header)) {
		return false, nil
	}
	if err := s.ReadFile(file.Ino, header, 0); err != nil {
		return false, err
	}
	return slices.ContainsFunc(programHeaders, func(h []byte) bool { return bytes.Equal(h, header) }), nil
}

// dirRoles looks at each directory once.
func (f *roleFinder) dirRoles(dir ino) (*dirRoles, error) {
	if known := f.dirs[dir]; known != nil {
		return known, nil
	}
	roles, err := f.inheritedRoles(dir)
	if err != nil {
		return nil, err
	}
	entered := f.state.Tree().Node(filesys.Attr{Ino: dir, Mode: syscall.S_IFDIR})
	roles.inCache = roles.inCache || dir != filesys.Root && entered.Has(cacheTag)
	if roles.hasScopeFor(roles.path) {
		roles.scope = roles.scope.Enter(entered, roles.path.String())
	}
	f.dirs[dir] = &roles
	return &roles, f.state.Tree().Err()
}

// inheritedRoles returns a directory's path, with what the directories above it say.
func (f *roleFinder) inheritedRoles(dir ino) (dirRoles, error) {
	if dir == filesys.Root && (f.namesOnly || f.advisor == nil) {
		return dirRoles{}, nil
	}
	if dir == filesys.Root {
		return dirRoles{scope: f.advisor.NewScope()}, nil
	}
	dentries, err := f.state.dentries(dir)
	if err != nil {
		return dirRoles{}, err
	}
	if len(dentries) == 0 {
		return dirRoles{}, errs.ErrNotFound
	}
	parent, err := f.dirRoles(dentries[0].Dir)
	if err != nil {
		return dirRoles{}, err
	}
	return dirRoles{path: parent.path.join(dentries[0].Name), inCache: parent.inCache, scope: parent.scope}, nil
}
