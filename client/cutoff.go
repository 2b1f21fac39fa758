package client

import (
	"crypto/rand"
	"errors"
	"io"
	"net/http"
	"syscall"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Connect gives a reset connection the code "canceled", which is right in a server. To a client a reset means that the
// server has gone, so this file changes the code to "unavailable".

// Do implements connect.HTTPClient.
func (c *caller) Do(r *http.Request) (*http.Response, error) {
	if r.Header.Get(coppicev1.RequestIDHeader) == "" {
		r.Header.Set(coppicev1.RequestIDHeader, rand.Text())
	}
	response, err := c.sendRouted(r)
	if err != nil {
		return nil, unavailableIfReset(err)
	}
	response.Body = resetAwareBody{response.Body}
	return response, nil
}

type resetAwareBody struct{ io.ReadCloser }

func (a resetAwareBody) Read(p []byte) (int, error) {
	n, err := a.ReadCloser.Read(p)
	return n, unavailableIfReset(err)
}

func unavailableIfReset(err error) error {
	if errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) {
		return connect.NewError(connect.CodeUnavailable, err)
	}
	return err
}
