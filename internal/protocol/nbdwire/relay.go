package nbdwire

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"time"
)

// Relay joins a client to a connection to another server, until either ends, and closes both. With a config
// it first requires TLS of the client, so that the client sees the certificate of the host that it called.
func Relay(ctx context.Context, client, server net.Conn, config *tls.Config) error {
	hangUp := func() { _, _ = client.Close(), server.Close() }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()
	secured := client
	if config != nil {
		if err := client.SetDeadline(time.Now().Add(HandshakeTime)); err != nil {
			return err
		}
		n, err := Greet(ctx, client, config)
		if err != nil {
			return err
		}
		if err := client.SetDeadline(time.Time{}); err != nil {
			return err
		}
		if _, err := io.CopyN(io.Discard, server, greetingSize); err != nil {
			return err
		}
		if _, err := server.Write(be.AppendUint32(nil, n.Flags)); err != nil {
			return err
		}
		secured = n.Socket
	}
	go func() {
		_, _ = io.Copy(server, secured)
		time.AfterFunc(time.Second, hangUp) // By then, a server that got a disconnect has answered everything else.
	}()
	_, err := io.Copy(secured, server)
	return err
}
