package compare

import (
	"bytes"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// cursor steps through a file's extents. If file is zero, it finds none.
type cursor struct {
	s       *State
	file    ino
	to      int64
	ahead   []filesys.Extent
	drained bool
}

// at returns the extent that starts at an offset. It returns a hole as an extent with no data.
func (c *cursor) at(offset int64) (_ filesys.Extent, err error) {
	for len(c.ahead) > 0 && c.ahead[0].To <= offset {
		c.ahead = c.ahead[1:]
	}
	if len(c.ahead) == 0 && !c.drained && c.file != 0 {
		c.ahead, err = c.s.extents(c.file, offset, c.to, pageSize)
		c.drained = len(c.ahead) < pageSize
	}
	switch {
	case len(c.ahead) == 0:
		return filesys.Extent{From: offset, To: c.to}, err
	case c.ahead[0].From > offset:
		return filesys.Extent{From: offset, To: c.ahead[0].From}, err
	}
	return c.ahead[0].Clip(offset, c.to), err
}

func (s *State) extents(file ino, from, to int64, limit int) ([]filesys.Extent, error) {
	return get(s, func(v filesys.View) (extents []filesys.Extent, err error) {
		err = v.Extents(file, from, to, func(e filesys.Extent) bool {
			extents = append(extents, e)
			return len(extents) < limit
		})
		return extents, err
	})
}

// differing visits the parts of a span in which two files do not share their bytes.
func (p *pair) differing(a, b ino, from, to int64, visit func(x, y filesys.Extent) error) error {
	oneSource, err := p.sameSource(a, b)
	if err != nil {
		return err
	}
	left, right := cursor{s: p.a, file: a, to: to}, cursor{s: p.b, file: b, to: to}
	for from < to {
		x, err := left.at(from)
		if err != nil {
			return err
		}
		y, err := right.at(from)
		if err != nil {
			return err
		}
		end := min(x.To, y.To)
		x, y = x.Clip(from, end), y.Clip(from, end)
		if x != y || x.Remote && !oneSource {
			if err := visit(x, y); err != nil {
				return err
			}
		}
		from = end
	}
	return nil
}

// sameSource reports whether two files' remote bytes come from the same object.
func (p *pair) sameSource(a, b ino) (bool, error) {
	if !p.sameLink() || a == 0 {
		return false, nil
	}
	source := func(s *State, file ino) (linkfs.ObjectID, error) {
		source, err := get(s, func(v filesys.View) (*record.Source, error) { return linkfs.Source(v, file) })
		if source == nil {
			return linkfs.ObjectID{}, err
		}
		return s.latest(linkfs.IDOf(source.GetObject()))
	}
	x, err := source(p.a, a)
	if err != nil {
		return false, err
	}
	y, err := source(p.b, b)
	return x == y, err
}

// latest follows an object through the renames and appends that write-back has made of it.
func (s *State) latest(id linkfs.ObjectID) (linkfs.ObjectID, error) {
	for seen := map[linkfs.ObjectID]bool{}; !seen[id]; {
		var fate *record.Fate
		if err := s.History(func(v filesys.View) (err error) {
			fate, err = linkfs.Fate(v, id)
			return err
		}); err != nil || fate.GetSuccessor() == nil {
			return id, err
		}
		seen[id], id = true, linkfs.IDOf(fate.GetSuccessor())
	}
	return id, nil
}

// startOf returns where the extent that covers the byte before end starts, in whichever state that is sooner.
func (p *pair) startOf(file ino, end int64) (int64, error) {
	x, err := p.a.extents(file, end-1, end, 1)
	if err != nil {
		return 0, err
	}
	y, err := p.b.extents(file, end-1, end, 1)
	for _, e := range append(x, y...) {
		end = min(end, e.From)
	}
	return end, err
}

// sameContent reads only the bytes that two files do not share, up to the first that differs.
func (p *pair) sameContent(a, b node) (_ bool, err error) {
	from, to := int64(0), a.Size
	if a.Size != b.Size {
		return false, nil
	}
	if ends, marked := p.changed[a.Ino]; marked && a.Ino == b.Ino && p.a.Link == 0 && p.b.Link == 0 {
		to = min(to, ends.greatest)
		if to > 0 {
			from, err = p.startOf(a.Ino, ends.least)
		}
	}
	if err != nil {
		return false, err
	}
	const chunk = 256 << 10
	var left, right []byte
	err = p.differing(a.Ino, b.Ino, from, to, func(x, y filesys.Extent) error {
		for at := x.From; at < x.To; at += chunk {
			n := min(chunk, x.To-at)
			if int64(len(left)) < n {
				left, right = make([]byte, n), make([]byte, n)
			}
			err := p.a.ReadFile(a.Ino, left[:n], at)
			if err == nil {
				err = p.b.ReadFile(b.Ino, right[:n], at)
			}
			switch {
			case errors.Is(err, errs.ErrStale) && (x.Remote || y.Remote): // The object has been replaced in its bucket.
				return errDiffer
			case err != nil:
				return err
			case !bytes.Equal(left[:n], right[:n]):
				return errDiffer
			}
		}
		return nil
	})
	if errors.Is(err, errDiffer) {
		return false, nil
	}
	return true, err
}

// Ranges visits, in order, the ranges of a block disk's image that have been written or discarded between two
// states. It reads no data.
func (h Host) Ranges(a, b *State, image filesys.Ino, visit func(offset, length int64) error) error {
	p := &pair{Host: h, a: a, b: b}
	var done, from, to int64
	finish := func() error {
		if from == to {
			return nil
		}
		return visit(from, to-from)
	}
	err := h.Trees.Diff(a.Root, b.Root, func(key []byte) error {
		end, isExtent := filesys.ExtentEnd(key)
		if !isExtent || filesys.Owner(key) != image {
			return nil
		}
		start, err := p.startOf(image, end)
		if err != nil {
			return err
		}
		start, done = max(start, done), end
		return p.differing(image, image, start, end, func(x, _ filesys.Extent) (err error) {
			if x.From != to {
				err, from = finish(), x.From
			}
			to = x.To
			return err
		})
	})
	if err != nil {
		return err
	}
	return finish()
}

// AnyRange reports whether Ranges would visit anything.
func (h Host) AnyRange(a, b *State, image filesys.Ino) (bool, error) {
	err := h.Ranges(a, b, image, func(int64, int64) error { return errDiffer })
	if errors.Is(err, errDiffer) {
		return true, nil
	}
	return false, err
}
