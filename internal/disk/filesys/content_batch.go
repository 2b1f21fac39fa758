package filesys

import "slices"

// WriteApart places extents of new data in a block disk's image, in order, and returns how many it has placed.
//
// A transaction's reads do not see its own edits. So WriteApart stops before an extent that overlaps an earlier one, or
// any old extent that an earlier one has cut. The caller goes on from there in another transaction.
func (c Content) WriteApart(extents []Extent) (placed int, err error) {
	c.t.Fresh = extents[0].Data
	c.t.Batch = slices.Grow(c.t.Batch, extentEditBytes*len(extents))
	touched := make([]span, 0, len(extents))
	for i, e := range extents {
		overlaps := func(s span) bool { return s.from < e.To && e.From < s.to }
		if slices.ContainsFunc(touched, overlaps) {
			break
		}
		if err := c.Extend(e.To); err != nil {
			return 0, err
		}
		reach, err := c.t.splice(c.n, e.From, e.To, extents[i:i+1])
		if err != nil {
			return 0, err
		}
		touched = append(touched, reach)
	}
	return len(touched), nil
}

// extentEditBytes is about what one extent adds to a batch.
const extentEditBytes = 48
