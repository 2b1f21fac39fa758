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

// clientConn reads a request's body and writes its response. It times out if the client stalls, or if its token ends.
type clientConn struct{ *request }

// minProgress is how many bytes of a response a client must accept within each stall timeout.
const minProgress = 256 << 10

// Read reads the body, and converts failures to S3 errors.
func (w clientConn) Read(p []byte) (int, error) {
	w.extendDeadline(w.control.SetReadDeadline)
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

func (w clientConn) Write(p []byte) (total int, err error) {
	for piece := range slices.Chunk(p, minProgress) {
		w.extendDeadline(w.control.SetWriteDeadline)
		n, err := w.w.Write(piece)
		total += n
		if err != nil {
			return total, err
		}
	}
	return total, nil
}

// extendDeadline extends a deadline, unless the token has ended. It checks that afterwards, so that it cannot undo a
// deadline that endWithToken sets meanwhile.
func (r *request) extendDeadline(setDeadline func(time.Time) error) {
	_ = setDeadline(time.Now().Add(r.g.stallTimeout))
	if closeDeadline := r.closeDeadline.Load(); closeDeadline != nil {
		_ = setDeadline(*closeDeadline)
	}
}

// endWithToken cuts the connection off if the token ends before the returned function is called.
func (r *request) endWithToken() (done func()) {
	var ending sync.WaitGroup // The handler must wait for the callback, which uses the response.
	ending.Add(1)
	stop := r.caller.OnEnd(func() {
		defer ending.Done()
		deadline := time.Now().Add(closingTimeout)
		r.closeDeadline.Store(&deadline)
		_ = r.control.SetReadDeadline(deadline)
		_ = r.control.SetWriteDeadline(deadline)
	})
	return func() {
		if !stop() {
			ending.Wait()
		}
	}
}
