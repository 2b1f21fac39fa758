// Package rest holds the code that the providers which speak HTTP share.
package rest

import (
	"context"
	"crypto/md5"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/backends"
)

const (
	// LargestWholePut is the largest object that is sent in one request to a store that also accepts parts.
	LargestWholePut = 32 << 20

	// IdleConnections is how many connections stay open, which is about how many a walk through small objects uses.
	IdleConnections = 256

	smallestPart  = 16 << 20
	parallelParts = 4
)

// StatusError classifies a failure by its HTTP status. The detail is the store's own code or message.
func StatusError(status int, detail string) error {
	var kind error
	switch {
	case status == http.StatusNotFound:
		kind = backends.ErrNotFound
	case status == http.StatusPreconditionFailed:
		kind = backends.ErrCondition
	case status == http.StatusNotImplemented:
		kind = backends.ErrUnsupported
	case status == http.StatusInsufficientStorage:
		kind = backends.ErrFull
	case status == http.StatusUnauthorized || status == http.StatusForbidden:
		kind = backends.ErrDenied
	case status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable:
		kind = backends.ErrThrottled
	case status == http.StatusRequestTimeout || status == http.StatusConflict ||
		status >= http.StatusInternalServerError:
		kind = errors.New("the store failed")
	default:
		kind = backends.ErrRefused
	}
	return fmt.Errorf("%w (HTTP %d %s)", kind, status, detail)
}

// WithoutURL drops the URL from a transport's error, since the URL may hold a signature.
func WithoutURL(err error) error {
	if request, ok := errors.AsType[*url.Error](err); ok {
		return request.Err
	}
	return err
}

// WholeSize returns an object's size from the answer to a ranged get, and refuses an answer that
// starts anywhere but at offset.
func WholeSize(contentRange string, contentLength, offset int64) (size int64, err error) {
	if contentRange == "" && offset == 0 {
		return contentLength, nil
	}
	var first, last int64
	if _, err := fmt.Sscanf(contentRange, "bytes %d-%d/%d", &first, &last, &size); err != nil || first != offset {
		return 0, fmt.Errorf("%w: asked for the bytes from %d, the store sent the range %q",
			backends.ErrRefused, offset, contentRange)
	}
	return size, nil
}

// PastEnd checks a store's answer that offset lies past an object's end. If it does not, the object has just been
// replaced, and another attempt will read it.
func PastEnd(o backends.Object, offset int64) error {
	if offset < o.Size {
		return errors.New("the object changed while it was being read")
	}
	return nil
}

// Superseded returns ErrCondition if a failure means that the requested version is no longer there, and otherwise err.
func Superseded(status int, err error) error {
	if errors.Is(err, backends.ErrNotFound) || status == http.StatusRequestedRangeNotSatisfiable {
		return backends.ErrCondition
	}
	return err
}

// Sort merges a page's objects and folders, which stores send separately.
func Sort(entries []backends.Entry) {
	slices.SortStableFunc(entries, func(a, b backends.Entry) int { return strings.Compare(a.Key, b.Key) })
}

// Objects converts an Origin's listing to a Bucket's page.
func Objects(listing backends.Listing, err error) (backends.Page, error) {
	page := backends.Page{Next: listing.Next}
	for _, e := range listing.Entries {
		page.Objects = append(page.Objects, e.Object)
	}
	return page, err
}

// Fill reads a response's body into p and closes it.
func Fill(p []byte, body io.ReadCloser) error {
	defer body.Close()
	if _, err := io.ReadFull(body, p); err != nil {
		return fmt.Errorf("the response was cut short: %w", WithoutURL(err))
	}
	_, _ = io.CopyN(io.Discard, body, 1) // Reading to EOF lets the connection be reused.
	return nil
}

// MD5 is the checksum that lets a store refuse a damaged upload.
func MD5(body *io.SectionReader) ([]byte, error) {
	sum := md5.New()
	_, err := io.Copy(sum, io.NewSectionReader(body, 0, body.Size()))
	return sum.Sum(nil), err
}

// PartSize returns a size of part that cuts body into at most maxParts parts.
func PartSize(body *io.SectionReader, maxParts int64) int64 {
	return max(smallestPart, (body.Size()+maxParts-1)/maxParts)
}

// SendParts cuts body into parts, all equal but the last, and sends a few at a time. It returns their
// receipts in order.
func SendParts[R any](
	ctx context.Context, body *io.SectionReader, size int64, send func(context.Context, int,
		*io.SectionReader) (R, error),
) ([]R, error) {
	receipts := make([]R, (body.Size()+size-1)/size)
	senders, ctx := errgroup.WithContext(ctx)
	senders.SetLimit(parallelParts)
	for i := range receipts {
		from := int64(i) * size
		senders.Go(func() (err error) {
			err = ctx.Err()
			if err == nil {
				receipts[i], err = send(ctx, i, io.NewSectionReader(body, from, min(size, body.Size()-from)))
			}
			return err
		})
	}
	return receipts, senders.Wait()
}
