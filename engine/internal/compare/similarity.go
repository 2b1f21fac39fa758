package compare

import (
	"bytes"
	"cmp"
	"hash/maphash"
	"slices"
	"syscall"

	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file recognizes a renamed file by its content, for when it has a new inode, as after a copy or `sed -i`. The
// measure is git's: two files are similar if they share half of the larger one. Only the source files that a side has
// added or removed are read, and only once a merge asks about a file that the other side has changed too.

const (
	// minShare is how much of the larger file two similar ones share.
	minShare = 0.5
	// maxSpan is the length at which a line is cut for comparison.
	maxSpan = 64
	// maxCandidates bounds the added files that are considered, and the removed ones.
	maxCandidates = 10_000
	// maxEffort bounds the bytes that are read for one side, together with the spans that are compared.
	maxEffort = 64 << 20
	// spanBytes estimates the memory of one span of a fingerprint.
	spanBytes = 32
)

// fingerprint says how many of a file's bytes are in spans with each hash.
type fingerprint map[uint64]int64

// candidates are the source files of one state that the other has neither by inode nor by path.
type candidates struct {
	state, other *State
	listed       bool
	files        []node // in order of path
	fingerprints map[ino]fingerprint
}

type similarityFinder struct {
	Host
	removed, added candidates
	seed           maphash.Seed
	effort         int64
	// incomplete is set once a limit has hidden some file.
	incomplete bool
}

func (h Host) newSimilarityFinder(base, side *State) *similarityFinder {
	return &similarityFinder{
		Host: h, seed: maphash.MakeSeed(),
		removed: candidates{state: base, other: side, fingerprints: map[ino]fingerprint{}},
		added:   candidates{state: side, other: base, fingerprints: map[ino]fingerprint{}},
	}
}

func isComparable(file filesys.Attr) bool {
	return file.Type() == syscall.S_IFREG && file.Size > 0 && file.Size <= MaxMergedSize
}

// find returns the added file that is most like a removed one.
func (f *similarityFinder) find(was node) (rename, error) {
	if !isComparable(was.Attr) {
		return rename{}, nil
	}
	best, matches, err := f.mostSimilar(was, &f.removed, &f.added)
	if matches == 0 || err != nil {
		return rename{}, err
	}
	_, origins, err := f.mostSimilar(best, &f.added, &f.removed)
	isListed := slices.ContainsFunc(f.removed.files, func(n node) bool { return n.Dentry == was.Dentry })
	if !isListed && !f.incomplete { // It is no source file, or it has been moved over another file.
		return rename{}, err
	}
	return rename{node: best, ambiguous: matches > 1 || origins > 1 || f.incomplete}, err
}

// originOf returns the removed file that is most like a file of the side. It is zero if there is none, or if the file
// is like one of some known origins.
func (f *similarityFinder) originOf(file node, known []node) (node, error) {
	if !isComparable(file.Attr) {
		return node{}, nil
	}
	best, matches, err := f.mostSimilar(file, &f.added, &f.removed)
	if matches == 0 || err != nil {
		return node{}, err
	}
	for _, origin := range known {
		if !isComparable(origin.Attr) {
			continue
		}
		if share, err := f.share(file, origin, &f.added, &f.removed); share >= minShare || err != nil {
			return node{}, err
		}
	}
	return best, nil
}

// mostSimilar compares a file with those of the other state. It also counts the ones that are similar to it.
func (f *similarityFinder) mostSimilar(file node, own, others *candidates) (best node, matches int, err error) {
	if err := f.list(others); err != nil {
		return best, 0, err
	}
	bestShare := 0.0
	for _, other := range others.files {
		if f.effort > maxEffort {
			f.incomplete = true
			break
		}
		share, err := f.share(file, other, own, others)
		if err != nil {
			return best, 0, err
		}
		if share < minShare {
			continue
		}
		matches++
		if share > bestShare {
			best, bestShare = other, share
		}
	}
	return best, matches, f.Spend(0) // This fails if the caller has given up.
}

// share returns how much of the larger of two files is in both. It is zero if their sizes are too far apart.
func (f *similarityFinder) share(file, other node, own, others *candidates) (float64, error) {
	f.effort++
	larger := float64(max(file.Size, other.Size))
	if float64(min(file.Size, other.Size)) < minShare*larger {
		return 0, nil
	}
	a, err := f.fingerprintOf(own, file)
	if err != nil {
		return 0, err
	}
	b, err := f.fingerprintOf(others, other)
	f.effort += int64(len(a))
	return float64(a.sharedWith(b)) / larger, err
}

func (a fingerprint) sharedWith(b fingerprint) (shared int64) {
	for hash, length := range a {
		shared += min(length, b[hash])
	}
	return shared
}

func (f *similarityFinder) fingerprintOf(c *candidates, file node) (fingerprint, error) {
	if known := c.fingerprints[file.Ino]; known != nil {
		return known, nil
	}
	text, err := c.state.text(file.Attr)
	if err != nil {
		return nil, err
	}
	spans := fingerprint{}
	for line := range bytes.Lines(text) {
		for span := range slices.Chunk(line, maxSpan) {
			spans[maphash.Bytes(f.seed, span)] += int64(len(span))
		}
	}
	c.fingerprints[file.Ino] = spans
	f.effort += file.Size
	return spans, f.Spend(nodeBytes + spanBytes*int64(len(spans)))
}

// list finds the candidates among the inodes that differ, unless it has done so already.
func (f *similarityFinder) list(c *candidates) error {
	if c.listed {
		return nil
	}
	c.listed = true
	roles := &roleFinder{state: c.state, advisor: f.Advisor}
	var last ino
	err := f.Trees.Diff(c.other.Root, c.state.Root, func(key []byte) error {
		if filesys.Owner(key) == last {
			return nil
		}
		last = filesys.Owner(key)
		if len(c.files) == maxCandidates {
			f.incomplete = true
			return nil
		}
		file, err := f.candidate(c, roles, last)
		if !file.exists() || err != nil {
			return cmp.Or(err, f.Spend(0))
		}
		c.files = append(c.files, file)
		return f.Spend(nodeBytes)
	})
	c.files = sortByPath(c.files, func(n node) *Path { return n.path })
	return err
}

// candidate returns the node of an inode if that is a candidate, and otherwise zero.
func (f *similarityFinder) candidate(c *candidates, roles *roleFinder, inode ino) (node, error) {
	if has, err := f.frozenView(c.state.Root).Has(inode); !has || err != nil {
		return node{}, err
	}
	attr, err := c.state.stat(inode)
	if !isComparable(attr) || err != nil {
		return node{}, err
	}
	if kept, err := c.state.counterpart(inode, c.other); kept != 0 || err != nil {
		return node{}, err
	}
	names, err := c.state.dentries(inode)
	if len(names) == 0 || err != nil {
		return node{}, err
	}
	if role, err := roles.roleOf(attr, names[0]); role != sourceFile && role != generatedFile || err != nil {
		return node{}, err
	}
	file, err := c.state.at(names[0])
	if err != nil {
		return node{}, err
	}
	if replaced, err := c.other.nodeAt(file.path); sameKind(replaced, file) || err != nil {
		return node{}, err
	}
	if ordinary, err := f.isOrdinary(c.state, file); !ordinary || err != nil {
		return node{}, err
	}
	return file, nil
}
