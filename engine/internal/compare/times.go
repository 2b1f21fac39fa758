package compare

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file decides the times of merged files. Build tools go by modification times, and a merge must never
// make an output look newer than a source that it was not built from. So:
//
//   - A file that a merge changes gets the merge's time, and is newer than all that the disk has built.
//   - Those files keep their order, a nanosecond apart, so what was out of date in the source still is.
//   - Files that are plainly a build's products keep their own times. They were built without the disk's changes.
//   - If a merge brings build output, the files that the disk has changed become newer than that. See outputs.go.

// Stamp is a file that gets a merge's time.
type Stamp struct {
	File filesys.Ino
	// Modified is its time in the source, and Original is that before any earlier merge stamped it.
	Modified, Original time.Time
	// Delay is how long after the merge's time its own is.
	Delay time.Duration

	compiled bool // The file is a program or a library.
	ours     bool // The file is one that the disk itself has changed.
}

func (s *State) originalTime(file filesys.Attr) (time.Time, error) {
	return get(s, func(v filesys.View) (time.Time, error) { return v.OriginalTime(file) })
}

// sameTime reports whether two files have one modification time, or would have but for merges. A
// directory's time does not count.
func (p *pair) sameTime(a, b node) (bool, error) {
	if a.IsDir() || a.Modified.Equal(b.Modified) {
		return true, nil
	}
	x, err := p.a.originalTime(a.Attr)
	if err != nil {
		return false, err
	}
	y, err := p.b.originalTime(b.Attr)
	return x.Equal(y), err
}

// timeOrder is the modification times of the files that a merge stamps, in Unix nanoseconds.
type timeOrder []int64

func (o timeOrder) sorted() timeOrder {
	slices.Sort(o)
	return slices.Compact(o)
}

// delay needs a sorted order. A time that is not in it gets the delay of the next one.
func (o timeOrder) delay(modified time.Time) time.Duration {
	rank, _ := slices.BinarySearch(o, modified.UnixNano())
	return time.Duration(rank)
}

// cacheTag marks a directory of files that can be made again, such as cargo's target. See bford.info/cachedir.
const cacheTag = "CACHEDIR.TAG"

// productFinder tells a state's build products from its other files.
type productFinder struct {
	state   *State
	inCache map[ino]bool // by directory
	// foundOutput is set once a merge has taken a product or a compiled file from the state.
	foundOutput bool
}

// maxKnownDirs bounds a productFinder's memory.
const maxKnownDirs = 1 << 16

func (f *productFinder) isProduct(at filesys.Dentry) (bool, error) {
	if strings.HasSuffix(at.Name, ".o") {
		return true, nil
	}
	if f.inCache == nil || len(f.inCache) > maxKnownDirs {
		f.inCache = map[ino]bool{filesys.Root: false}
	}
	var unknown []ino
	dir := at.Dir
	inCache, known := f.inCache[dir]
	for !known {
		unknown = append(unknown, dir)
		err := f.state.Read(func(v filesys.View) error {
			v.Guard = nil // A linked bucket is not asked for the tag.
			_, err := v.Lookup(unknown[len(unknown)-1], cacheTag)
			inCache = err == nil
			if errors.Is(err, errs.ErrNotFound) {
				dir, err = v.Parent(unknown[len(unknown)-1])
			}
			return err
		})
		if err != nil {
			return false, err
		}
		if inCache {
			break
		}
		inCache, known = f.inCache[dir]
	}
	for _, dir := range unknown {
		f.inCache[dir] = inCache
	}
	return inCache, nil
}

// stampFor returns the stamp, but for its delay, of a file that a merge takes from the finder's state. It is nil
// for a build product.
func (f *productFinder) stampFor(file filesys.Attr, at filesys.Dentry) (*Stamp, error) {
	if product, err := f.isProduct(at); product || err != nil {
		return nil, err
	}
	original, err := f.state.originalTime(file)
	return &Stamp{File: file.Ino, Modified: file.Modified, Original: original}, err
}
