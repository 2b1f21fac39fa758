// Package secretfile reads the files in which a server's operator keeps keys, tokens and credentials.
package secretfile

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
)

const maxSize = 64 << 10

// Read returns a file's content, less the space and the byte order mark that an editor may put around it.
func Read(path string) ([]byte, error) {
	if !filepath.IsAbs(path) {
		return nil, fmt.Errorf("%q must be an absolute path on the server's host", path)
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	content, err := io.ReadAll(io.LimitReader(f, maxSize+1))
	if len(content) > maxSize {
		return nil, fmt.Errorf("%s is larger than %d KiB", path, maxSize>>10)
	}
	return bytes.Trim(bytes.TrimPrefix(content, []byte("\uFEFF")), " \t\r\n"), err
}
