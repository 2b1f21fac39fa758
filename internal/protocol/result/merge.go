package result

import (
	"bufio"
	"bytes"
	"io"
	"slices"

	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Merge is the outcome of a merge.
type Merge struct {
	Merged      bool            `json:"merged"`
	Base        string          `json:"base"`
	Saved       string          `json:"saved"`
	FastForward bool            `json:"fast_forward"`
	Conflicts   []MergeConflict `json:"conflicts"`
	Changes     []Change        `json:"changes"`
	mergeNotes
}

type mergeNotes struct {
	Notes []string `json:"notes"`
}

func notesOf(r *coppicev1.MergeResponse) mergeNotes {
	return mergeNotes{append([]string{}, r.GetNotes()...)}
}

// MergeConflict is a path, and what each side did to it.
type MergeConflict struct {
	Path       string `json:"path"`
	PathBase64 []byte `json:"path_base64,omitempty"`
	Ours       string `json:"ours"`
	Theirs     string `json:"theirs"`
	Why        string `json:"why,omitempty"`
	// Resolution is "ours", "theirs" or "markers", unless the conflict has stopped the merge.
	Resolution string `json:"resolution,omitempty"`
}

// MergeOf converts a response, and so holds all of its whole paths at once. WriteMerge does not.
func MergeOf(r *coppicev1.MergeResponse) Merge {
	return Merge{
		Merged: r.GetMerged(), Base: r.GetBase(), Saved: r.GetSaved(), FastForward: r.GetFastForward(),
		Conflicts:  List(r.GetConflicts(), func(c *coppicev1.MergeConflict) MergeConflict { return conflictOf(r, c) }),
		Changes:    List(r.GetChanges(), func(c *coppicev1.Change) Change { return ChangeOf(WithWholePaths(r, c)) }),
		mergeNotes: notesOf(r),
	}
}

// WriteMerge writes the JSON of MergeOf(r), and builds one whole path at a time.
func WriteMerge(out io.Writer, r *coppicev1.MergeResponse) error {
	w := listWriter{out: bufio.NewWriter(out)}
	w.printf("{\n  \"merged\": %t,\n  \"base\": %q,\n  \"saved\": %q,\n  \"fast_forward\": %t,\n  \"conflicts\": [",
		r.GetMerged(), r.GetBase(), r.GetSaved(), r.GetFastForward())
	for _, c := range r.GetConflicts() {
		if err := w.writeItem(conflictOf(r, c)); err != nil {
			return err
		}
	}
	w.endList()
	w.printf(",\n  \"changes\": [")
	for _, c := range r.GetChanges() {
		if err := w.writeItem(ChangeOf(WithWholePaths(r, c))); err != nil {
			return err
		}
	}
	w.endList()
	return w.endWith(notesOf(r))
}

func conflictOf(r *coppicev1.MergeResponse, c *coppicev1.MergeConflict) MergeConflict {
	path := WholePath(r, c.GetFolder(), c.GetPath())
	return MergeConflict{
		Path: string(path), PathBase64: bytesUnlessUTF8(path), Ours: c.GetOurs(), Theirs: c.GetTheirs(),
		Why: c.GetWhy(), Resolution: c.GetResolution(),
	}
}

// WithWholePaths returns a copy of one of a response's changes, whose paths start at the root.
func WithWholePaths(r *coppicev1.MergeResponse, c *coppicev1.Change) *coppicev1.Change {
	whole := proto.CloneOf(c)
	whole.Folder, whole.Path = 0, WholePath(r, c.GetFolder(), c.GetPath())
	whole.FromFolder, whole.From = 0, WholePath(r, c.GetFromFolder(), c.GetFrom())
	return whole
}

// WholePath returns the path of a name in one of the folders of a response's table.
func WholePath(r *coppicev1.MergeResponse, folder uint32, name []byte) []byte {
	names := [][]byte{name}
	for earlier := r.GetFolders(); folder > 0 && int(folder) <= len(earlier); {
		next := earlier[folder-1]
		names = append(names, next.GetName())
		earlier, folder = earlier[:folder-1], next.GetParent()
	}
	slices.Reverse(names)
	return bytes.Join(names, []byte("/"))
}
