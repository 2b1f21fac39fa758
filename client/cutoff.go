package client

import (
	"errors"
	"io"
	"net/http"
	"syscall"

	"connectrpc.com/connect"
)

// Connect gives a reset connection the code canceled, which is right in a server. To a client it means that the server
// has gone.

// Do is connect.HTTPClient's.
func (c *caller) Do(r *http.Request) (*http.Response, error) {
	response, err := c.send(r)
	if err != nil {
		return nil, unavailableIfReset(err)
	}
	response.Body = answer{response.Body}
	return response, nil
}

type answer struct{ io.ReadCloser }

func (a answer) Read(p []byte) (int, error) {
	n, err := a.ReadCloser.Read(p)
	return n, unavailableIfReset(err)
}

func unavailableIfReset(err error) error {
	if errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) {
		return connect.NewError(connect.CodeUnavailable, err)
	}
	return err
}
