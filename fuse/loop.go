package fuse

import (
	"encoding/binary"
	"errors"
	"runtime"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// spinTime is how long a reader stays awake after a reply, while a program is sending one request straight after another.
// Waking its CPU would cost about as much.
const spinTime = 50 * time.Microsecond

// spinners counts them for the process. They never take more than half of its CPUs.
var spinners atomic.Int32

// loop carries requests from a mount's device to the library's parser, and replies back. It stands in for the library's own
// loop, which always keeps spare readers.
type loop struct {
	device     int
	protocol   *gofuse.ProtocolServer
	handler    *handler
	maxRequest int
	readers    readers
	awaited    atomic.Int32 // requests in hand that a program waits for
}

// serve returns once the kernel has let go of a mount, and every request is over.
func serve(server *gofuse.Server, h *handler, opts *gofuse.MountOptions) {
	l := &loop{protocol: gofuse.NewProtocolServer(h, opts), handler: h, maxRequest: opts.MaxWrite}
	// The server has had the kernel's greeting, whose terms the parser must know too.
	greeting, _ := binary.Append(nil, binary.NativeEndian, server.KernelSettings()) // its size is fixed
	l.protocol.HandleRequest([][]byte{greeting}, [][]byte{make([]byte, headroom)})
	withDevice(server, func(fd int) {
		l.device, l.readers.read = fd, l.read
		l.readers.run()
	})
	server.Serve() // which finds the same end, and closes the device
}

func (l *loop) read() {
	for stay, hurried := true, false; stay; {
		began := time.Now()
		if hurried {
			l.spin(began)
		}
		q, held, err := l.receive()
		if err != nil {
			l.handler.unmounted()
			return
		}
		soon := time.Since(began) < 2*spinTime // allowing for a wake-up
		var alone bool
		alone, stay = l.answer(q)
		hurried = alone && soon
		if held != nil {
			held.giveBack()
		}
	}
}

func (l *loop) spin(since time.Time) {
	defer spinners.Add(-1)
	if int(spinners.Add(1)) > runtime.GOMAXPROCS(0)/2 {
		return
	}
	for !l.hasRequest() && time.Since(since) < spinTime {
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // in case the program is on this CPU
	}
}

func (l *loop) hasRequest() bool {
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(l.device), Events: unix.POLLIN}}, 0)
	return ready > 0
}

// receive waits for a request. A small one is copied, so that any number can wait for locks or for a bucket.
func (l *loop) receive() (_ request, held *buffer, _ error) {
	b := takeBuffer(l.maxRequest)
	n, err := syscall.Read(l.device, b.bytes)
	for errors.Is(err, syscall.EINTR) || errors.Is(err, syscall.ENOENT) { // the kernel withdrew one
		n, err = syscall.Read(l.device, b.bytes)
	}
	q := request(b.bytes[:max(n, 0)])
	if q.isLarge() {
		return q, b, nil
	}
	defer b.giveBack()
	return slices.Clone(q), nil, err
}

func (l *loop) answer(q request) (alone, stay bool) {
	awaited := q.isAwaited()
	alone = l.readers.took(q, awaited && l.awaited.Add(1) > 1)
	reply := takeBuffer(q.replyData())
	defer reply.giveBack()
	n, _ := l.protocol.HandleRequest([][]byte{q}, [][]byte{reply.bytes}) // it fails only for want of room
	if awaited {
		l.awaited.Add(-1)
	}
	keptOthersWaiting := alone && awaited && l.hasRequest() // asked before the reply can bring the next
	if n > 0 {
		if _, err := syscall.Write(l.device, reply.bytes[:n]); err != nil {
			l.handler.log.Debug("the kernel did not take a reply", "opcode", q.opcode(), "error", err)
		}
	}
	return alone, l.readers.done(q, keptOthersWaiting)
}
