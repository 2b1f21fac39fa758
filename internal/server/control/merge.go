package control

import (
	"context"
	"errors"
	"fmt"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

func (s diskService) Merge(ctx context.Context, r *coppicev1.MergeRequest) (*coppicev1.MergeResponse, error) {
	opts := engine.MergeOptions{
		At: map[string]engine.Side{}, Markers: r.GetMarkers(), Prefer: engine.Side(r.GetPrefer()),
		WholeFiles: r.GetWholeFiles(), DryRun: r.GetDryRun(),
	}
	for _, path := range r.GetOursAt() {
		opts.At[string(path)] = engine.Ours
	}
	for _, path := range r.GetTheirsAt() {
		if opts.At[string(path)] == engine.Ours {
			return nil, fmt.Errorf("%w: the path %.200q is given to both sides", engine.ErrInvalid, path)
		}
		opts.At[string(path)] = engine.Theirs
	}
	source, err := engine.ParseRef(r.GetSource())
	if err == nil && r.GetBase() != "" {
		opts.Base, err = engine.ParseRef(r.GetBase())
	}
	if err != nil {
		return nil, err
	}
	done, err := caller(ctx).Merge(ctx, source, r.GetDisk(), opts)
	if errors.Is(err, engine.ErrBusy) && done.FastForward {
		err = whenFree(func() (err error) {
			done, err = caller(ctx).Merge(ctx, source, r.GetDisk(), opts)
			return err
		})
	}
	if err != nil {
		return nil, err
	}
	return mergeResponse(done, r.GetFolderTable()), nil
}

const maxNotes = 1000

func mergeResponse(done engine.Merge, folderTable bool) *coppicev1.MergeResponse {
	response := &coppicev1.MergeResponse{
		Merged: done.Merged, Base: done.Base.String(), Saved: done.Saved.String(), FastForward: done.FastForward,
	}
	for _, note := range done.Notes[:min(len(done.Notes), maxNotes)] {
		response.Notes = append(response.Notes, strings.ToValidUTF8(note.Path.String()+": "+note.Text, "?"))
	}
	paths := pathEncoder{response: response, room: wholePathBytes}
	if folderTable {
		paths.numbers = map[*engine.MergePath]uint32{nil: 0}
	}
	for _, c := range done.Conflicts {
		if !paths.beginItem() {
			return response
		}
		conflict := &coppicev1.MergeConflict{
			Ours: string(c.Ours), Theirs: string(c.Theirs), Why: c.Why, Resolution: string(c.Winner),
		}
		if c.Marked {
			conflict.Resolution = "markers"
		}
		conflict.Folder, conflict.Path = paths.encode(c.Path)
		response.Conflicts = append(response.Conflicts, conflict)
	}
	for _, c := range done.Changes {
		if !paths.beginItem() {
			return response
		}
		change := changeMessage(engine.PathChange{Kind: c.Kind, Differs: c.Aspects.Names(), Old: c.Old, New: c.New})
		change.Combined = c.Combined
		change.Folder, change.Path = paths.encode(c.Path)
		if c.From != nil {
			change.FromFolder, change.From = paths.encode(c.From)
		}
		response.Changes = append(response.Changes, change)
	}
	return response
}

// A response with no folder table has room for wholePathBytes of paths, and wholePathBytesPerItem more for each item.
const (
	wholePathBytes        = 16 << 20
	wholePathBytesPerItem = 256
)

// pathEncoder writes the paths of a merge's response, either whole or with a folder table.
type pathEncoder struct {
	response *coppicev1.MergeResponse
	numbers  map[*engine.MergePath]uint32 // of the folders in the table, or nil if there is no table
	room     int                          // for whole paths, in bytes
}

// beginItem reports whether the response has room for another item. If not, it marks the response as truncated.
func (e *pathEncoder) beginItem() bool {
	e.room += wholePathBytesPerItem
	e.response.Truncated = e.room < 0
	return !e.response.GetTruncated()
}

// encode returns the number of a folder, and the path from there.
func (e *pathEncoder) encode(path *engine.MergePath) (folder uint32, rest []byte) {
	if e.numbers == nil {
		whole := path.String()
		e.room -= len(whole)
		return 0, []byte(whole)
	}
	dir, name := path.Split()
	return e.numberOf(dir), []byte(name)
}

// numberOf adds a folder to the table, unless it is there already.
func (e *pathEncoder) numberOf(dir *engine.MergePath) uint32 {
	if number, listed := e.numbers[dir]; listed {
		return number
	}
	parent, name := e.encode(dir)
	e.response.Folders = append(e.response.Folders, &coppicev1.MergeFolder{Parent: parent, Name: name})
	e.numbers[dir] = uint32(len(e.response.GetFolders()))
	return e.numbers[dir]
}
