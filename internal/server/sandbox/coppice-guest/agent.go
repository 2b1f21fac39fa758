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
	"time"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// localProxy is the proxy's address for commands. The agent relays from there to the host, so that it can reset the
// connections that a pause has cut off.
const localProxy = "127.0.0.1:3128"

type agent struct {
	random *os.File // opened before any command could remove it

	mu       sync.Mutex
	wakeID   string
	vm       context.Context // ends when the guest is resumed in another VM
	leaveVM  context.CancelFunc
	commands map[string]context.CancelFunc
}

func serve() error {
	random, err := os.Open("/dev/urandom")
	if err != nil {
		return err
	}
	if err := setOOMScore(neverKilled); err != nil {
		return err
	}
	a := &agent{random: random, commands: map[string]context.CancelFunc{}}
	a.vm, a.leaveVM = context.WithCancel(context.Background())
	proxy, err := net.Listen("tcp", localProxy)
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
	go accept(proxy, a.relay)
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

// reset aborts a connection, so that its other end cannot mistake that for the end of the data.
func reset(conn net.Conn) {
	_ = conn.(*net.TCPConn).SetLinger(0)
	_ = conn.Close()
}

func (a *agent) relay(near net.Conn) {
	vm := a.thisVM()
	far, err := new(net.Dialer).DialContext(vm, "tcp", guest.ProxyAddress.String())
	if err != nil {
		return
	}
	defer far.Close()
	resetBoth := func() {
		reset(near)
		reset(far)
	}
	defer context.AfterFunc(vm, resetBoth)()
	pass := func(to, from net.Conn) {
		if _, err := io.Copy(to, from); err != nil || to.(*net.TCPConn).CloseWrite() != nil {
			resetBoth()
		}
	}
	go pass(far, near)
	pass(near, far)
}

func (a *agent) serveRequest(raw net.Conn) {
	if raw.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap() != guest.ProxyAddress.Addr() {
		return // Only the host may ask, or any user of the guest could become root.
	}
	conn := &guest.Conn{Conn: raw}
	var r guest.Request
	var result guest.Result
	_, payload, err := conn.Receive()
	if err != nil {
		return
	}
	err = json.Unmarshal(payload, &r)
	switch {
	case err != nil:
	case r.Run != nil:
		result, err = a.run(conn, *r.Run)
	case r.Kill != "":
		a.kill(r.Kill)
	case r.Freeze != "":
		err = a.freeze(r.Freeze)
	case r.Wake != nil:
		err = a.wake(*r.Wake)
	case r.Halt:
		err = halt()
	default:
		err = errors.New("the guest's agent is too old for this request")
	}
	if err != nil {
		result.Error = err.Error()
	}
	if conn.SendJSON(guest.KindResult, result) == nil {
		_, _ = io.Copy(io.Discard, raw) // Closing with unread input would send a reset, which could discard the result.
	}
}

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
	return syncRoot()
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
