package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/internal/relay"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

type agent struct {
	random   *os.File // opened before any command could remove it
	commands commandTable

	mu      sync.Mutex
	wakeID  string
	vm      context.Context // ends when the guest is resumed in another VM
	leaveVM context.CancelFunc
}

func serve() error {
	random, err := os.Open("/dev/urandom")
	if err != nil {
		return err
	}
	if err := setOOMScore(neverKilled); err != nil {
		return err
	}
	a := &agent{random: random}
	a.vm, a.leaveVM = context.WithCancel(context.Background())
	proxy, err := net.Listen("tcp", localProxy.String())
	if err != nil {
		return err
	}
	requests, err := net.Listen("tcp", guest.AgentAddress.String())
	if err != nil {
		return err
	}
	// A first packet saves the host from waiting for ARP.
	if conn, err := net.Dial("udp", guest.ProxyAddress.String()); err == nil {
		_, _ = conn.Write(nil)
	}
	go accept(proxy, a.relayToProxy)
	accept(requests, a.serveRequest)
	return nil
}

func accept(l net.Listener, serve func(net.Conn)) {
	for {
		conn, err := l.Accept()
		if err != nil { // The guest may be out of descriptors.
			time.Sleep(100 * time.Millisecond)
			continue
		}
		go func() {
			defer conn.Close()
			serve(conn)
		}()
	}
}

func (a *agent) thisVM() context.Context {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.vm
}

// call is one request from the host.
type call struct {
	*guest.Conn
	// delivered, if set, is called once the host has read the result.
	delivered func()
}

// untilHangUp returns a context that ends with the connection. The caller must not read from that any more.
func (c *call) untilHangUp() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer cancel()
		_, _ = io.Copy(io.Discard, c.Conn.Conn)
	}()
	return ctx
}

// isFromHost guards every request, since any user of the guest could otherwise become root.
func isFromHost(conn net.Conn) bool {
	return conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap() == guest.ProxyAddress.Addr()
}

func (a *agent) serveRequest(raw net.Conn) {
	if !isFromHost(raw) {
		return
	}
	c := &call{Conn: &guest.Conn{Conn: raw}}
	var r guest.Request
	_, payload, err := c.Receive()
	if err != nil || json.Unmarshal(payload, &r) != nil {
		return
	}
	if r.Wake == nil { // A Wake is what ends the connections of the last VM.
		defer context.AfterFunc(a.thisVM(), func() { relay.Reset(raw) })()
	}
	result, err := a.answer(c, r)
	if errors.Is(err, errRelayed) {
		return
	}
	if err != nil {
		result.Error = err.Error()
		result.Errno, _ = errors.AsType[syscall.Errno](err)
	}
	if c.SendJSON(guest.KindResult, result) != nil {
		return
	}
	// Closing with unread input would send a reset, which could discard the result.
	if _, err := io.Copy(io.Discard, raw); err == nil && c.delivered != nil {
		c.delivered()
	}
}

func (a *agent) answer(c *call, r guest.Request) (result guest.Result, err error) {
	switch {
	case r.Run != nil:
		return a.commands.run(c, *r.Run)
	case r.Join != nil:
		return a.commands.join(c, *r.Join)
	case r.Input != nil:
		err = a.commands.sendInput(c, *r.Input)
	case r.Signal != nil:
		err = a.commands.signal(*r.Signal)
	case r.Kill != "":
		_ = a.commands.signal(guest.Signal{ID: r.Kill, Number: int32(syscall.SIGKILL)}) // It may have ended.
	case r.Resize != nil:
		err = a.commands.resize(*r.Resize)
	case r.List:
		err = a.commands.list(c)
	case r.File != nil:
		result.File, err = serveFile(c, *r.File)
	case r.Port != 0:
		err = relayToPort(c, r.Port)
	case r.Freeze != "":
		err = a.freeze(r.Freeze)
	case r.Wake != nil:
		result.Version, result.Mounts, err = guest.Version, true, a.wake(*r.Wake)
	case r.Halt:
		err = halt()
	default:
		err = errors.New("the guest's agent is too old for this request")
	}
	return result, err
}

// refusal is an error with a message of its own, and an errno that tells the host its kind.
type refusal struct {
	errno   syscall.Errno
	message string
}

func refuse(errno syscall.Errno, format string, args ...any) error {
	return refusal{errno, fmt.Sprintf(format, args...)}
}

func (r refusal) Error() string { return r.message }
func (r refusal) Unwrap() error { return r.errno }

func setFrozen(value string) error { return os.WriteFile(cgroup+"/cgroup.freeze", []byte(value), 0) }

func (a *agent) freeze(wakeID string) (err error) {
	a.mu.Lock()
	if a.wakeID == wakeID || a.wakeID == "" {
		err = setFrozen("1")
	}
	a.mu.Unlock()
	if err != nil {
		return err
	}
	awaitCgroup("frozen 1", 2*time.Second) // A process that is late still stops before it leaves the kernel.
	return syncDisks()
}

func awaitCgroup(event string, timeout time.Duration) bool {
	for deadline := time.Now().Add(timeout); time.Now().Before(deadline); time.Sleep(2 * time.Millisecond) {
		if events, _ := os.ReadFile(cgroup + "/cgroup.events"); strings.Contains(string(events), event) {
			return true
		}
	}
	return false
}

// wake sets the clock and any new identity, and thaws the commands. No command runs before the guest has its own
// entropy. Any other failure is only logged, since the guest caused it, and it must not cost the guest its processes.
func (a *agent) wake(w guest.Wake) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.wakeID = w.ID
	err := setClock(w.Time)
	if w.Identity != nil {
		a.leaveVM()
		a.vm, a.leaveVM = context.WithCancel(context.Background())
		if err := reseed(a.random, w.Identity.Entropy); err != nil {
			return fmt.Errorf("add entropy: %w", err)
		}
		err = errors.Join(err, applyIdentity(*w.Identity))
	}
	if err = errors.Join(err, setFrozen("0")); err != nil {
		log.Print(err)
	}
	return nil
}
