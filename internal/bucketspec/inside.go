package bucketspec

import (
	"fmt"
	"path/filepath"
)

// Inside returns a bucket's folder, and whether that is in a data directory, among those that the engine empties.
func Inside(dataDir, url string) (string, bool) {
	folder, isFolder := Folder(url)
	inside, err := filepath.Rel(dataDir, folder)
	return folder, isFolder && err == nil && filepath.IsLocal(inside)
}

// CheckPlace refuses such a bucket for a server's own, unless it is the one that it would have anyway.
func CheckPlace(dataDir, url string) error {
	if folder, inside := Inside(dataDir, url); inside && filepath.Clean(folder) != filepath.Join(dataDir, "bucket") {
		return fmt.Errorf("%s is inside the data directory; put the bucket elsewhere, or leave --bucket out", folder)
	}
	return nil
}
