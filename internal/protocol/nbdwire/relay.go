package nbdwire

import (
	"context"
	"crypto/tls"
	"fmt"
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
		if err := answerGreeting(server, n.Flags); err != nil {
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

// Option is one of a client's options.
type Option struct {
	Kind uint32
	Data []byte
}

func (o Option) send(server net.Conn) error {
	_, err := server.Write(AppendCounted(be.AppendUint32(be.AppendUint64(nil, MagicOption), o.Kind), o.Data))
	return err
}

// Resume repeats on a new connection a handshake that a client has begun elsewhere. It sends the options that have been
// agreed and takes their replies, and then sends the pending one, whose replies are for the client.
func Resume(server net.Conn, flags uint32, agreed []Option, pending Option) error {
	if err := server.SetDeadline(time.Now().Add(HandshakeTime)); err != nil {
		return err
	}
	if err := answerGreeting(server, flags); err != nil {
		return err
	}
	for _, o := range agreed {
		if err := o.send(server); err != nil {
			return err
		}
		if err := awaitAck(server); err != nil {
			return err
		}
	}
	if err := pending.send(server); err != nil {
		return err
	}
	return server.SetDeadline(time.Time{})
}

func answerGreeting(server net.Conn, flags uint32) error {
	if _, err := io.CopyN(io.Discard, server, greetingSize); err != nil {
		return err
	}
	_, err := server.Write(be.AppendUint32(nil, flags))
	return err
}

// awaitAck skips the replies to an option, up to the one that accepts it.
func awaitAck(server net.Conn) error {
	for {
		var head [20]byte
		if _, err := io.ReadFull(server, head[:]); err != nil {
			return err
		}
		if _, err := io.CopyN(io.Discard, server, int64(be.Uint32(head[16:]))); err != nil {
			return err
		}
		switch kind := be.Uint32(head[12:]); {
		case kind == RepAck:
			return nil
		case kind>>31 == 1:
			return fmt.Errorf("the other server refused option %d", be.Uint32(head[8:]))
		}
	}
}
