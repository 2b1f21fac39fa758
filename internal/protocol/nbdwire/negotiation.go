package nbdwire

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"time"
)

// HandshakeTime bounds a handshake.
const HandshakeTime = 30 * time.Second

const (
	magicGreeting = 0x4e42444d41474943
	// MagicOption opens each of a client's options.
	MagicOption      = 0x49484156454f5054
	magicOptionReply = 0x0003e889045565a9

	greetingSize = 18
	maxOption    = 64 << 10
)

// These are the handshake flags.
const (
	FlagFixedNewstyle = 1 << 0
	FlagNoZeroes      = 1 << 1
)

// These are the options.
const (
	OptExportName      = 1
	optAbort           = 2
	OptList            = 3
	OptStartTLS        = 5
	OptInfo            = 6
	OptGo              = 7
	OptStructuredReply = 8
	OptListMetaContext = 9
	OptSetMetaContext  = 10
)

// These are the types of reply to an option.
const (
	RepAck            = 1
	RepServer         = 2
	RepInfo           = 3
	RepMetaContext    = 4
	RepErrUnsup       = 1<<31 | 1
	RepErrPolicy      = 1<<31 | 2
	RepErrInvalid     = 1<<31 | 3
	repErrTLSRequired = 1<<31 | 5
	RepErrUnknown     = 1<<31 | 6
)

// Negotiation is the server's end of a fixed newstyle handshake.
type Negotiation struct {
	Socket net.Conn
	Flags  uint32 // the flags that the client sent
	Option uint32 // the option that is being answered
}

// Greet begins a handshake. With a config, it refuses each option until the client has begun TLS.
func Greet(ctx context.Context, socket net.Conn, config *tls.Config) (*Negotiation, error) {
	greeting := be.AppendUint64(be.AppendUint64(nil, magicGreeting), MagicOption)
	var flags [4]byte
	if _, err := socket.Write(be.AppendUint16(greeting, FlagFixedNewstyle|FlagNoZeroes)); err != nil {
		return nil, err
	}
	if _, err := io.ReadFull(socket, flags[:]); err != nil {
		return nil, err
	}
	n := &Negotiation{Socket: socket, Flags: be.Uint32(flags[:])}
	if n.Flags&^(FlagFixedNewstyle|FlagNoZeroes) != 0 {
		return nil, fmt.Errorf("unknown client flags %#x", n.Flags)
	}
	if config == nil {
		return n, nil
	}
	if err := n.awaitStartTLS(); err != nil {
		return nil, err
	}
	secure := tls.Server(socket, config)
	n.Socket = secure
	return n, secure.HandshakeContext(ctx)
}

func (n *Negotiation) awaitStartTLS() error {
	for {
		data, err := n.Next()
		switch {
		case err != nil:
		case n.Option == OptExportName:
			err = errors.New("a client chose an export without TLS")
		case n.Option != OptStartTLS:
			err = n.Reply(repErrTLSRequired, []byte("this server needs TLS; use an nbds:// URI"))
		case len(data) > 0:
			err = n.Reply(RepErrInvalid, []byte("this option takes no data"))
		default:
			return n.Reply(RepAck, nil)
		}
		if err != nil {
			return err
		}
	}
}

// Next reads an option, and returns its data. It returns io.EOF if the client gives up.
func (n *Negotiation) Next() ([]byte, error) {
	var head [16]byte
	if _, err := io.ReadFull(n.Socket, head[:]); err != nil {
		return nil, err
	}
	n.Option = be.Uint32(head[8:])
	length := be.Uint32(head[12:])
	if be.Uint64(head[:]) != MagicOption {
		return nil, errors.New("an option has the wrong magic number")
	}
	if length > maxOption {
		return nil, fmt.Errorf("an option of %d bytes is longer than the limit of %d", length, maxOption)
	}
	data := make([]byte, length)
	if _, err := io.ReadFull(n.Socket, data); err != nil || n.Option != optAbort {
		return data, err
	}
	_ = n.Reply(RepAck, nil) // The client need not wait for this reply.
	return nil, io.EOF
}

// Reply answers the option that was read last.
func (n *Negotiation) Reply(kind uint32, data []byte) error {
	b := be.AppendUint32(be.AppendUint32(be.AppendUint64(nil, magicOptionReply), n.Option), kind)
	_, err := n.Socket.Write(AppendCounted(b, data))
	return err
}

// AppendCounted appends data after its 32-bit length.
func AppendCounted(b, data []byte) []byte {
	return append(be.AppendUint32(b, uint32(len(data))), data...)
}
