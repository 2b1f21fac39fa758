package guest

import (
	"bufio"
	"net"
	"net/netip"
)

// A workspace is a FUSE mount in the guest, whose messages process 1 relays over a connection that the host opens to
// MountAddress. The host's first frame is a Mount. The answer is KindStarted, or a Result that says why not.
//
// A connection to a workspace that is already mounted replaces the earlier one. The guest then sends again each request
// that has had no reply. So before it stores a guest, the host must answer every request that it has acted on, and
// learn from a KindFlushReplies that the guest has those replies.

// MountAddress is where process 1 listens.
var MountAddress = netip.AddrPortFrom(AgentAddress.Addr(), 1022)

// The kinds of frame on a workspace's connection.
const (
	// KindFUSE is a request from the kernel, or a reply to it.
	KindFUSE Kind = 'f'
	// KindNotification is a message that the kernel may hold up. Those are written in order, apart from the replies.
	KindNotification Kind = 'n'
	// The guest sends each of these back once it has written the replies, or also the notifications, that came before.
	KindFlushReplies       Kind = 'p'
	KindFlushNotifications Kind = 'P'
)

// Mount asks for a workspace's messages, after mounting it if need be.
type Mount struct {
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only,omitempty"`
	// MaxRead is the most data that a request may carry or ask for.
	MaxRead int `json:"max_read"`
}

// Buffered returns a Conn that reads ahead, which suits one that carries many small frames.
func Buffered(conn net.Conn) *Conn {
	const bufferBytes = 32 << 10
	return &Conn{Conn: bufferedConn{conn, bufio.NewReaderSize(conn, bufferBytes)}}
}

type bufferedConn struct {
	net.Conn
	in *bufio.Reader
}

func (c bufferedConn) Read(p []byte) (int, error) { return c.in.Read(p) }
