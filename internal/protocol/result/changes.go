package result

import (
	"unicode/utf8"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Change is one path of a diff or a merge. JSON holds only UTF-8, so a path that is not valid UTF-8 is given in base64
// as well.
type Change struct {
	Path       string   `json:"path"`
	PathBase64 []byte   `json:"path_base64,omitempty"`
	Change     string   `json:"change"`
	From       string   `json:"from"`
	FromBase64 []byte   `json:"from_base64,omitempty"`
	Type       string   `json:"type"`
	Differs    []string `json:"differs"`
	OldSize    int64    `json:"old_size"`
	Size       int64    `json:"size"`
	// These are set only if line counts or patches were asked for.
	Binary       bool   `json:"binary"`
	LinesAdded   int32  `json:"lines_added"`
	LinesRemoved int32  `json:"lines_removed"`
	Patch        string `json:"patch"`
	// Combined is set in a merge, for a file that has the changes of both sides.
	Combined bool `json:"combined,omitempty"`
}

// bytesUnlessUTF8 returns the path, or nil if it is valid UTF-8.
func bytesUnlessUTF8(path []byte) []byte {
	if utf8.Valid(path) {
		return nil
	}
	return path
}

// ChangeOf converts a change from the API's message.
func ChangeOf(c *coppicev1.Change) Change {
	return Change{
		Path:         string(c.GetPath()),
		PathBase64:   bytesUnlessUTF8(c.GetPath()),
		Change:       c.GetChange(),
		From:         string(c.GetFrom()),
		FromBase64:   bytesUnlessUTF8(c.GetFrom()),
		Type:         c.GetType(),
		Differs:      append([]string{}, c.GetDiffers()...),
		OldSize:      c.GetOldSize(),
		Size:         c.GetSize(),
		Binary:       c.GetBinary(),
		LinesAdded:   c.GetLinesAdded(),
		LinesRemoved: c.GetLinesRemoved(),
		Patch:        c.GetPatch(),
		Combined:     c.GetCombined(),
	}
}

// Range is a range of bytes in a block disk.
type Range struct {
	Offset int64 `json:"offset"`
	Length int64 `json:"length"`
}

// Diff is the difference between two states. It has Changes for files disks. For block disks it has Ranges, and the two
// sizes.
type Diff struct {
	Kind    string   `json:"kind"`
	Changes []Change `json:"changes"`
	Ranges  []Range  `json:"ranges"`
	OldSize int64    `json:"old_size"`
	Size    int64    `json:"size"`
	DiffSummary
}

// Add appends the next part of a streamed diff.
func (d *Diff) Add(part *coppicev1.DiffResponse) {
	if part.GetKind() != "" {
		*d = Diff{
			Kind:    part.GetKind(),
			Changes: []Change{},
			Ranges:  []Range{},
			OldSize: part.GetOldSize(),
			Size:    part.GetSize(),
		}
	}
	d.DiffSummary = DiffSummaryOf(part)
	d.Changes = append(d.Changes, List(part.GetChanges(), ChangeOf)...)
	d.Ranges = append(d.Ranges,
		List(part.GetRanges(), func(r *coppicev1.Range) Range { return Range{r.GetOffset(), r.GetLength()} })...)
}
