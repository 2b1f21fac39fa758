package packs

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"regexp"
	"strings"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/errs"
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
func (e *edition) newObject(folder string) (*record.Object, frame.Codec) {
	var random [16]byte
	_, _ = rand.Read(random[:]) // it never fails
	object := &record.Object{Name: fmt.Sprintf("%s/%08x-%x", folder, e.head.GetJournal(), random), Key: e.keys.Newest()}
	codec, _ := e.keys.Codec(object.GetName(), object.GetKey()) // the keyring has its newest key
	return object, codec
}

// put needs no condition, since no name is used twice.
func (s *Store) put(ctx context.Context, object *record.Object, content []byte) error {
	object.Size = int64(len(content))
	_, err := s.opts.Bucket.Put(ctx, object.GetName(), io.NewSectionReader(bytes.NewReader(content), 0, object.GetSize()), backends.Condition{})
	if err != nil {
		s.mu.Lock()
		s.cleaner.listed = false // it may have been stored all the same
		s.mu.Unlock()
	}
	return s.failed(err)
}

// RequireUnused refuses a bucket that holds anything but what this store's own starts have left.
func (s *Store) RequireUnused(ctx context.Context, id journal.ID) error {
	var foreign error
	err := backends.Each(ctx, s.opts.Bucket, "", func(o backends.Object) error {
		folderMarker := o.Size == 0 && (o.Key == "" || strings.HasSuffix(o.Key, "/"))
		if !folderMarker && !backends.IsProbe(o.Key) && !belongsTo(id, o.Key) {
			foreign = errs.New(errs.ErrExists, "%s already holds other data, such as %q; Coppice needs an empty prefix of its own", s.opts.Name, o.Key)
		}
		return foreign
	})
	if foreign != nil {
		return foreign
	}
	return s.failed(err)
}

// CopyFrom fills an unused bucket with another's store. HEAD goes last, so it can be done again.
func (s *Store) CopyFrom(ctx context.Context, from *Store) error {
	e := from.current.Load()
	for object := range e.objects() {
		content := make([]byte, object.GetSize())
		if err := from.get(ctx, object, 0, content); err != nil {
			return err
		} else if err := s.put(ctx, &record.Object{Name: object.GetName()}, content); err != nil {
			return err
		}
	}
	if _, err := s.opts.Bucket.Put(ctx, headName, backends.Text(e.encoded), backends.Condition{Absent: true}); err != nil {
		return s.failed(err)
	}
	return s.Load(ctx)
}
