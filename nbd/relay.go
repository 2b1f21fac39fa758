package nbd

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"time"
)

const greetingSize = 18

// Relay joins a client to a connection to another server, until either ends, and closes both. With a config
// it first requires TLS of the client, so that the client sees the certificate of the host that it called.
func Relay(ctx context.Context, client, server net.Conn, config *tls.Config) error {
	hangUp := func() { _, _ = client.Close(), server.Close() }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()
	secured := client
	if config != nil {
		h := handshake{server: &Server{tls: config}, socket: client, relaying: true}
		if err := errors.Join(client.SetDeadline(time.Now().Add(patience)), h.run(ctx), client.SetDeadline(time.Time{})); err != nil {
			return err
		} else if _, err := io.CopyN(io.Discard, server, greetingSize); err != nil {
			return err
		} else if _, err := server.Write(be.AppendUint32(nil, h.flags)); err != nil {
			return err
		}
		secured = h.socket
	}
	go func() {
		_, _ = io.Copy(server, secured)
		time.AfterFunc(time.Second, hangUp) // a server that got a disconnect has answered the rest by then
	}()
	_, err := io.Copy(secured, server)
	return err
}
