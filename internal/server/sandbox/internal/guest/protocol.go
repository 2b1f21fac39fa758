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
	KindStarted Kind = 's' // the command can now be killed
	KindInput   Kind = '0' // an empty one ends the input
	KindStdout  Kind = '1'
	KindStderr  Kind = '2'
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
}

// Command is a command to run.
type Command struct {
	ID      string        `json:"id"`
	Args    []string      `json:"args"`
	Env     []string      `json:"env"`
	Dir     string        `json:"dir"`
	Timeout time.Duration `json:"timeout_ns"`
}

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
	Error    string `json:"error,omitempty"`
	Status   int32  `json:"status"`
	TimedOut bool   `json:"timed_out"`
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

// SendJSON sends a Request or a Result.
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
