package compare

import (
	"slices"
	"time"

	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file decides the times of merged files. Build tools go by modification times, and a merge must never
// make an output look newer than a source that it was not built from. So:
//
//   - A file that a merge changes gets the merge's time, and is newer than all that the disk has built.
//   - Files of one role keep their order, a nanosecond apart, so what was out of date in the source still is.
//   - What make is sure to write again is backdated. To make, it is then as if the merge had not brought it.
//   - Intermediate files keep their own times. They were built without the disk's changes.
//   - Other build output becomes older than the files that either side has changed. See outputs.go.

// backdating is how much older than the merge a backdated file is. Unlike a fixed date, it gives each version of a file
// a time of its own. The result is after 1980, which is as early as a zip file can hold.
const backdating = 40 * 365 * 24 * time.Hour

// Stamp is a file that gets a merge's time.
type Stamp struct {
	File filesys.Ino
	// Modified is its time in the source, and Original is that before any earlier merge stamped it.
	Modified, Original time.Time
	// Delay is how long after the merge's time its own is.
	Delay time.Duration

	role role
	ours bool // The file is one that the disk itself has changed.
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

// timeOrder is the modification times of the files that a merge stamps, by rank, in Unix nanoseconds.
type timeOrder [rankCount][]int64

func (o *timeOrder) add(s *Stamp) {
	o[s.rank()] = append(o[s.rank()], s.Modified.UnixNano())
}

func (o *timeOrder) sort() {
	for rank, times := range o {
		slices.Sort(times)
		o[rank] = slices.Compact(times)
	}
}

// delay needs a sorted order. A time that is not in it gets the delay of the next one, or else the last of its rank.
func (o *timeOrder) delay(s *Stamp) time.Duration {
	if s.role == remadeFile {
		return -backdating
	}
	place, _ := slices.BinarySearch(o[s.rank()], s.Modified.UnixNano())
	for _, earlier := range o[:s.rank()] {
		place += len(earlier) + 1
	}
	return time.Duration(place)
}

// stampFor returns the stamp, but for its delay, of one of the state's files. It is nil for an intermediate file.
func (f *roleFinder) stampFor(file filesys.Attr, at filesys.Dentry) (*Stamp, error) {
	role, err := f.roleOf(file, at)
	if err != nil || role == intermediateFile {
		return nil, err
	}
	original, err := f.state.originalTime(file)
	return &Stamp{File: file.Ino, Modified: file.Modified, Original: original, role: role}, err
}
