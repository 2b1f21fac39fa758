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
	// Refuse early, before the client sends a large body in vain.
	if err == nil && (b.size < 0 || b.size > smallBuffer) {
		err = r.objects.CheckPut(o)
	}
	if err != nil {
		return err
	}
	content, sums, err := r.stage(b)
	if err != nil {
		return err
	}
	defer content.Close()
	o.Sums = sums
	stored, err := r.objects.Put(o, content)
	if err != nil {
		return err
	}
	r.setHeader("ETag", quoted(stored.ETag))
	r.setStoredVersion(stored)
	r.setChecksum(stored.Sums)
	return r.reply(http.StatusOK)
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
