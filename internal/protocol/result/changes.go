package result

import (
	"unicode/utf8"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Change is one path of a diff or a merge. JSON holds only UTF-8, so a path that is not comes in base64 as well.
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
	// These are filled in on request.
	Binary       bool   `json:"binary"`
	LinesAdded   int32  `json:"lines_added"`
	LinesRemoved int32  `json:"lines_removed"`
	Patch        string `json:"patch"`
}

func unlessText(path []byte) []byte {
	if utf8.Valid(path) {
		return nil
	}
	return path
}

// ChangeOf converts one.
func ChangeOf(c *coppicev1.Change) Change {
	return Change{
		string(c.GetPath()), unlessText(c.GetPath()), c.GetChange(), string(c.GetFrom()), unlessText(c.GetFrom()), c.GetType(),
		append([]string{}, c.GetDiffers()...), c.GetOldSize(), c.GetSize(), c.GetBinary(), c.GetLinesAdded(), c.GetLinesRemoved(), c.GetPatch(),
	}
}

// Range is part of a block disk.
type Range struct {
	Offset int64 `json:"offset"`
	Length int64 `json:"length"`
}

// Diff has changes for files disks. For block disks it has ranges, and their sizes.
type Diff struct {
	Kind    string   `json:"kind"`
	Changes []Change `json:"changes"`
	Ranges  []Range  `json:"ranges"`
	OldSize int64    `json:"old_size"`
	Size    int64    `json:"size"`
}

// Add takes in the next part.
func (d *Diff) Add(part *coppicev1.DiffResponse) {
	if part.GetKind() != "" {
		*d = Diff{part.GetKind(), []Change{}, []Range{}, part.GetOldSize(), part.GetSize()}
	}
	d.Changes = append(d.Changes, List(part.GetChanges(), ChangeOf)...)
	d.Ranges = append(d.Ranges, List(part.GetRanges(), func(r *coppicev1.Range) Range { return Range{r.GetOffset(), r.GetLength()} })...)
}
