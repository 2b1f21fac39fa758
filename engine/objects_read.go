package engine

import (
	"bytes"
	"errors"
	"io"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// maxUnpinned is the largest object that Open reads at once. Any other is read from a frozen copy of its disk.
const maxUnpinned = 128 << 10

// ObjectRef names a version of an object, or with no Version the latest.
type ObjectRef struct {
	Key, Version string
	// WithParts asks for the parts that it was made of.
	WithParts bool
}

// Description is all that is known of an object, which may be a delete marker.
type Description struct {
	Object
	Details
	Parts []Part
}

// ObjectReader reads one state of an object, whatever happens to it meanwhile.
type ObjectReader struct {
	Description
	io.ReaderAt
	file *File // nil if its bytes are in memory
}

// Close lets go of that state.
func (r *ObjectReader) Close() error {
	if r.file == nil {
		return nil
	}
	return r.file.Close()
}

// Describe returns ErrNotFound if there is no such version.
func (o *Objects) Describe(ref ObjectRef) (Description, error) {
	d, _, err := o.describe(o.s, ref, -1)
	return d, err
}

// describe also reads the object's bytes, if they are no more than most and none is in a linked bucket.
func (o *Objects) describe(s *Files, ref ObjectRef, most int64) (d Description, content []byte, err error) {
	err = rereading(func() error {
		var payload objectfs.Payload
		facets, err := readObjects(o, s, func(v objectfs.View) (_ objectfs.Metadata, err error) {
			if d.Object, err = v.Object(ref.Key, ref.Version); err != nil {
				return objectfs.Metadata{}, err
			}
			payload = objectfs.Payload{}
			if s.completeObject(&d.Object); d.Size <= most {
				err = v.Gather(&payload, objectfs.Inode(d.Object), 0, d.Size)
			}
			if _, remote := errors.AsType[filesys.NotImported](err); remote {
				payload, err = objectfs.Payload{}, nil
			}
			facets, failure := v.Metadata(d.Object)
			return facets, errors.Join(err, failure)
		})
		data := s.e.store.Reader(store.WaitForBucket)
		if err == nil {
			d.Details, err = facets.Details(data)
		}
		if err == nil && ref.WithParts {
			d.Parts, err = facets.Parts(data)
		}
		if content = make([]byte, payload.Size); err != nil {
			return err
		}
		return filesys.ReadExtents(data, content, 0, payload.Extents)
	})
	return d, content, err
}

// Open is Describe, with the object's bytes.
func (o *Objects) Open(ref ObjectRef) (*ObjectReader, error) {
	d, content, err := o.describe(o.s, ref, maxUnpinned)
	if err != nil {
		return nil, err
	} else if d.Size > int64(len(content)) {
		return o.openFrozen(ref)
	}
	return &ObjectReader{Description: d, ReaderAt: bytes.NewReader(content)}, nil
}

// OpenToShare is Open for a reader whose Content will be stored again.
func (o *Objects) OpenToShare(ref ObjectRef) (*ObjectReader, error) {
	if o.s.d.isLinkedDisk() { // a frozen copy would not refresh its way there
		if _, err := o.Describe(ref); err != nil {
			return nil, err
		}
	}
	return o.openFrozen(ref)
}

func (o *Objects) openFrozen(ref ObjectRef) (*ObjectReader, error) {
	s, err := o.freeze()
	if err != nil {
		return nil, err
	}
	d, _, err := o.describe(s, ref, -1)
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	s.d.mu.Lock()
	defer s.d.mu.Unlock()
	f := s.openFile(Attr{Ino: objectfs.Inode(d.Object)}, false)
	f.ownsSession = true
	if d.Size > cachedObject {
		return &ObjectReader{d, streamed{f}, f}, nil
	}
	return &ObjectReader{d, f, f}, nil
}

func (o *Objects) freeze() (*Files, error) {
	e := o.a.e
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := o.s.err(); err != nil {
		return nil, err
	} else if o.s.d.removed {
		return nil, errRemoved
	}
	d, err := e.pin(o.s.d, true)
	if err != nil {
		return nil, err
	}
	return o.a.newSession(d, OpenOptions{ReadOnly: true, Frozen: true}), nil
}
