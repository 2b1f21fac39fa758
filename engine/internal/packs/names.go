package packs

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"regexp"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// A name is a folder, the store's journal id, and 128 random bits. The id keeps cleaning to the
// store's own objects. The random part needs no counter to be durable, and differs even between two
// copies of one data directory.
const (
	packFolder     = "packs"
	manifestFolder = "manifests"
)

var namePattern = regexp.MustCompile(`^(?:` + packFolder + `|` + manifestFolder + `)/([0-9a-f]{8})-[0-9a-f]{32}$`)

func belongsTo(id journal.ID, name string) bool {
	parts := namePattern.FindStringSubmatch(name)
	return parts != nil && parts[1] == fmt.Sprintf("%08x", id)
}

// newObject names an object, and returns how to write its frames.
func (e *bucketState) newObject(folder string) (*record.Object, frame.Codec) {
	var random [16]byte
	_, _ = rand.Read(random[:]) // it never fails
	object := &record.Object{Name: fmt.Sprintf("%s/%08x-%x", folder, e.head.GetJournal(), random), Key: e.keys.Newest()}
	codec, _ := e.keys.Codec(object.GetName(), object.GetKey()) // the keyring has its newest key
	return object, codec
}

// put needs no condition, since no name is used twice.
func (s *Store) put(ctx context.Context, object *record.Object, content []byte) error {
	object.Size = int64(len(content))
	_, err := s.opts.Bucket.Put(ctx, object.GetName(),
		io.NewSectionReader(bytes.NewReader(content), 0, object.GetSize()), backends.Condition{})
	if err != nil {
		s.mu.Lock()
		s.cleaner.listed = false // it may have been stored all the same
		s.mu.Unlock()
	}
	return s.failed(err)
}
