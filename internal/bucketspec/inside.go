package bucketspec

import (
	"fmt"
	"path/filepath"
)

// Inside returns the folder of a file:// bucket, and whether that lies inside a data directory.
func Inside(dataDir, url string) (string, bool) {
	folder, isFolder := Folder(url)
	inside, err := filepath.Rel(dataDir, folder)
	return folder, isFolder && err == nil && filepath.IsLocal(inside)
}

// CheckLocation refuses a server's bucket that lies inside its data directory, unless it is the default one,
// DATA/bucket.
func CheckLocation(dataDir, url string) error {
	if folder, inside := Inside(dataDir, url); inside && filepath.Clean(folder) != filepath.Join(dataDir, "bucket") {
		return fmt.Errorf("%s is inside the data directory; put the bucket elsewhere, or leave --bucket out", folder)
	}
	return nil
}
