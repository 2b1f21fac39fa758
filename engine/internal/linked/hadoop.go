package linked

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/coppicefs/coppice/backends"
)

// Hadoop's older connectors, and EMR, mark the folder "a/" with an empty object "a_$folder$". A disk reads those
// markers, and removes one with its folder, but never writes one.
const hadoopSuffix = "_$folder$"

func hadoopMarkerOf(folder string) string { return strings.TrimSuffix(folder, "/") + hadoopSuffix }

// withHadoopFolders returns a page of a listing, with each marker replaced by its folder.
func withHadoopFolders(entries []backends.Entry) []backends.Entry {
	changed := false
	for i, e := range entries {
		name, isMarker := strings.CutSuffix(e.Key, hadoopSuffix)
		if _, last := path.Split(name); isMarker && e.Size == 0 && last != "" {
			entries[i], changed = backends.Entry{Object: backends.Object{Key: name + "/"}, Folder: true}, true
		}
	}
	if changed {
		slices.SortStableFunc(entries, func(a, b backends.Entry) int { return strings.Compare(a.Key, b.Key) })
	}
	return entries
}

// hadoopMarker returns a folder's marker, or nil if it has none.
func (l *Link) hadoopMarker(ctx context.Context, folder string) (*backends.Entry, error) {
	marker, err := l.bucket.describe(ctx, hadoopMarkerOf(folder))
	if errors.Is(err, backends.ErrRefused) { // With the suffix, the key may be too long for the store.
		return nil, nil
	}
	if marker == nil || marker.Size > 0 {
		return nil, err
	}
	return marker, nil
}

func (j *job) removeHadoopMarker(folder string) error {
	marker, err := j.hadoopMarker(j.ctx, folder)
	if marker == nil {
		return err
	}
	_, err = j.bucket.remove(j.ctx, marker)
	return err
}
