// Package guest is the protocol between a sandbox's host and the agent in its guest.
//
// The host opens a TCP connection for each request. Both sides send frames:
//
//	kind (1 byte) | length (4 bytes, big-endian) | payload
//
// The host's first frame is a Request, and the agent's last is a Result. A paused guest keeps its agent, so the
// protocol may only be added to. The host trusts nothing that it is sent.
package guest

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"
)

// Every sandbox has these same addresses, in a network of its own.
var (
	AgentAddress = netip.MustParseAddrPort("198.18.0.2:1023")
	ProxyAddress = netip.MustParseAddrPort("198.18.0.1:3128")
)

// Kind says what a frame holds.
type Kind byte

// The kinds of frame.
const (
	KindRequest Kind = 'q'
	KindStarted Kind = 's' // a Process for a command; empty for a watch or a port
	KindInput   Kind = '0' // an empty one ends the input
	KindStdout  Kind = '1' // also a file's content
	KindStderr  Kind = '2'
	KindSkipped Kind = 'k' // how many bytes of output are missing
	KindItem    Kind = 'i' // a Process, a File or an Event
	KindResult  Kind = 'r'
)

// MaxPayload is the largest payload of a frame, in bytes.
const MaxPayload = 1 << 20

// ErrTooLong is the error for a frame with a larger payload.
var ErrTooLong = errors.New("a frame is too long")

// Request is a request to the agent. Exactly one of its fields is set.
type Request struct {
	Run *Command `json:"run,omitempty"`
	// Kill ends the command that has this id.
	Kill string `json:"kill,omitempty"`
	// Freeze stops every command and writes the page cache back. Its value is the ID of the last Wake, so that a Freeze
	// which arrives after a later Wake stops nothing.
	Freeze string `json:"freeze,omitempty"`
	Wake   *Wake  `json:"wake,omitempty"`
	// Halt kills every command, and leaves the root disk clean.
	Halt bool `json:"halt,omitempty"`

	// The rest need an agent of Version 1.

	Join   *Join   `json:"join,omitempty"`
	Input  *Input  `json:"input,omitempty"`
	Signal *Signal `json:"signal,omitempty"`
	Resize *Resize `json:"resize,omitempty"`
	// List has the agent send an item for each Process.
	List bool         `json:"list,omitempty"`
	File *FileRequest `json:"file,omitempty"`
	// Port connects to a TCP port in the guest. After KindStarted, the connection carries its bytes with no frames.
	Port uint16 `json:"port,omitempty"`
}

// Version is what today's agent answers to a Wake. That of release 1 is 0.
const Version = 1

// Wake sets the clock, and then lets commands run.
type Wake struct {
	ID   string    `json:"turn"`
	Time time.Time `json:"time"`
	// Identity is set in a new VM, where every earlier connection is dead.
	Identity *Identity `json:"identity,omitempty"`
}

// Identity is what sets a guest apart from others that began with the same memory.
type Identity struct {
	Hostname  string `json:"hostname"`
	MachineID string `json:"machine_id"`
	Entropy   []byte `json:"entropy"`
	// Authority is the proxy's certificate, as PEM.
	Authority string `json:"authority"`
	Report    string `json:"report"`
}

// Result ends a request.
type Result struct {
	Error string `json:"error,omitempty"`
	// Errno says what kind of error it is, if that is known.
	Errno    syscall.Errno `json:"errno,omitempty"`
	Status   int32         `json:"status"`
	TimedOut bool          `json:"timed_out"`
	Signal   int32         `json:"signal,omitempty"`
	File     *File         `json:"file,omitempty"`
	Version  int           `json:"version,omitempty"`
	// Mounts is set in the answer to a Wake if the guest can mount workspaces.
	Mounts bool `json:"mounts,omitempty"`
}

// Conn carries frames. Several goroutines may send, but only one may receive.
type Conn struct {
	net.Conn
	sendMu sync.Mutex
}

// Send sends one frame.
func (c *Conn) Send(kind Kind, payload []byte) error {
	if len(payload) > MaxPayload {
		return ErrTooLong
	}
	c.sendMu.Lock()
	defer c.sendMu.Unlock()
	_, err := c.Write(slices.Concat(binary.BigEndian.AppendUint32([]byte{byte(kind)}, uint32(len(payload))), payload))
	return err
}

// SendJSON sends a value as one frame.
func (c *Conn) SendJSON(kind Kind, value any) error {
	payload, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return c.Send(kind, payload)
}

// Receive returns the next frame.
func (c *Conn) Receive() (Kind, []byte, error) {
	var head [5]byte
	if _, err := io.ReadFull(c, head[:]); err != nil {
		return 0, nil, err
	}
	length := binary.BigEndian.Uint32(head[1:])
	if length > MaxPayload {
		return 0, nil, ErrTooLong
	}
	payload := make([]byte, length)
	_, err := io.ReadFull(c, payload)
	return Kind(head[0]), payload, err
}

// Await returns the agent's Result, after calling each for every frame before it.
func (c *Conn) Await(each func(Kind, []byte) error) (result Result, err error) {
	for {
		kind, payload, err := c.Receive()
		if err != nil {
			return result, err
		}
		if kind != KindResult {
			err = each(kind, payload)
		} else if err = json.Unmarshal(payload, &result); err == nil {
			return result, nil
		}
		if err != nil {
			return result, err
		}
	}
}

// Writer returns a writer that sends frames of one kind, and never an empty one.
func (c *Conn) Writer(kind Kind) io.Writer { return frameWriter{c, kind} }

type frameWriter struct {
	conn *Conn
	kind Kind
}

func (f frameWriter) Write(p []byte) (n int, err error) {
	for part := range slices.Chunk(p, MaxPayload) {
		if err := f.conn.Send(f.kind, part); err != nil {
			return n, err
		}
		n += len(part)
	}
	return n, nil
}

// Input returns a reader of the input frames. It gives io.EOF only at the empty frame that ends them.
func (c *Conn) Input() io.Reader { return &inputReader{conn: c} }

type inputReader struct {
	conn   *Conn
	unread []byte
	ended  bool
}

func (r *inputReader) Read(p []byte) (int, error) {
	if len(r.unread) == 0 && !r.ended {
		_, data, err := r.conn.Receive()
		if err != nil {
			return 0, errors.New("the input was cut off")
		}
		r.unread, r.ended = data, len(data) == 0
	}
	if r.ended {
		return 0, io.EOF
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}
