package s3gw

import (
	"errors"
	"io"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/johannesboyne/gofakes3"
)

// wire is a request's connection. It lasts while the client makes progress, and its token holds.
type wire struct{ *request }

// leastProgress is what a client must take of a response within the stall time.
const leastProgress = 256 << 10

// Read gives the body as it arrives.
func (w wire) Read(p []byte) (int, error) {
	w.renew(w.control.SetReadDeadline)
	n, err := w.Body.Read(p)
	switch {
	case err == nil:
		return n, nil
	case errors.Is(err, os.ErrDeadlineExceeded):
		return n, failf(codeTimeout, "the body stopped arriving")
	case err == io.EOF:
		return n, err
	}
	return n, failf(gofakes3.ErrIncompleteBody, "the body was cut short")
}

func (w wire) Write(p []byte) (total int, err error) {
	for piece := range slices.Chunk(p, leastProgress) {
		w.renew(w.control.SetWriteDeadline)
		n, err := w.w.Write(piece)
		total += n
		if err != nil {
			return total, err
		}
	}
	return total, nil
}

// renew sets a deadline before it looks for a cut-off, so that one that comes meanwhile is not undone.
func (r *request) renew(setDeadline func(time.Time) error) {
	_ = setDeadline(time.Now().Add(r.g.stallTime))
	if cutOff := r.cutOff.Load(); cutOff != nil {
		_ = setDeadline(*cutOff)
	}
}

// endWithToken cuts the connection off if the token ends before the returned function is called.
func (r *request) endWithToken() (done func()) {
	var ending sync.WaitGroup // the response must not be touched once the handler returns
	ending.Add(1)
	stop := r.caller.OnEnd(func() {
		defer ending.Done()
		deadline := time.Now().Add(closingGrace)
		r.cutOff.Store(&deadline)
		_, _ = r.control.SetReadDeadline(deadline), r.control.SetWriteDeadline(deadline)
	})
	return func() {
		if !stop() {
			ending.Wait()
		}
	}
}
