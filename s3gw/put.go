package s3gw

import (
	"errors"
	"net/http"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

// maxPut is the largest body that one request may store, as in S3.
const maxPut = engine.MaxPartSize

func (r *request) putObject() error {
	o, err := r.newObject()
	if err != nil {
		return err
	}
	b, err := r.openContent()
	if err != nil {
		return err
	}
	if _, err := r.store(o, b, 0); err != nil {
		return err
	}
	return r.reply(http.StatusOK)
}

// store makes a body of at least minSize bytes an object, and sets the headers that describe the result.
func (r *request) store(o engine.NewObject, b *body, minSize int64) (stored engine.Object, err error) {
	if b.size < 0 || b.size > smallBuffer { // Refuse early, before the client sends a large body in vain.
		if err := r.objects.CheckPut(o); err != nil {
			return stored, err
		}
	}
	content, sums, err := r.stage(b)
	if err != nil {
		return stored, err
	}
	defer content.Close()
	if content.Size() < minSize {
		return stored, failf(codeTooSmall, "the file must have at least %d bytes", minSize)
	}
	o.Sums = sums
	stored, err = r.objects.Put(o, content)
	if err != nil {
		return stored, err
	}
	r.setHeader("ETag", quoted(stored.ETag))
	r.setStoredVersion(stored)
	r.setChecksum(stored.Sums)
	r.setExpiry(stored, o.Tags)
	return stored, nil
}

func (r *request) openContent() (*body, error) {
	if r.ContentLength == 0 && r.Header.Get("Content-Length") == "" {
		return nil, failf(gofakes3.ErrMissingContentLength, "the request must say how long its body is")
	}
	return r.openBody(maxPut, codeTooLarge)
}

// stage stores a body in a nameless file, and returns that only if the body's checksums verify.
func (r *request) stage(b *body) (*engine.Content, engine.Sums, error) {
	content, err := r.objects.Stage(b, b.size, b)
	if err != nil {
		return nil, engine.Sums{}, err
	}
	sums, err := b.verify()
	if err != nil {
		return nil, sums, errors.Join(err, content.Close())
	}
	return content, sums, nil
}
