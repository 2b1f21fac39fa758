package fuse

import (
	"context"
	"encoding/binary"
	"errors"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
)

// spinTime is how long a reader stays awake after a reply, while a program is sending one request straight after another.
// Waking its CPU would cost about as much.
const spinTime = 50 * time.Microsecond

// These bound the data of a mount's requests in hand, in multiples of its largest. Past the first, no request is read until one is over.
// The second is what the kernel's own queue allows for reading ahead.
const (
	writesInHand = 32
	readsInHand  = maxBackground
)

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
	replies    *semaphore.Weighted
	awaited    atomic.Int32 // requests in hand that a program waits for
}

// serve returns once the kernel has let go of a mount, and every request is over.
func serve(server *gofuse.Server, h *handler, opts *gofuse.MountOptions) {
	l := &loop{protocol: gofuse.NewProtocolServer(h, opts), handler: h, maxRequest: opts.MaxWrite}
	l.readers.budget, l.replies = writesInHand*l.maxRequest, semaphore.NewWeighted(readsInHand*int64(l.maxRequest))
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
			l.end(err)
			return
		}
		soon := time.Since(began) < 2*spinTime // allowing for a wake-up
		var alone bool
		alone, stay = l.answer(q, held.room())
		hurried = alone && soon
		held.giveBack()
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

func (l *loop) end(cause error) {
	if errors.Is(cause, syscall.ENODEV) {
		l.handler.unmounted()
	} else { // the library's loop takes over, once every reader has left
		l.handler.log.Error("cannot read the kernel's requests", "error", cause)
	}
}

// receive waits for a request. All but the largest move to a buffer that fits, so that many can wait for locks or for a bucket.
func (l *loop) receive() (request, *buffer, error) {
	b := takeBuffer(l.maxRequest)
	n, err := syscall.Read(l.device, b.bytes)
	for errors.Is(err, syscall.EINTR) || errors.Is(err, syscall.ENOENT) { // the kernel withdrew one
		n, err = syscall.Read(l.device, b.bytes)
	}
	if err != nil {
		return nil, nil, err
	} else if n-headroom > l.maxRequest/8 {
		return b.bytes[:n], b, nil
	}
	defer b.giveBack()
	fitting := takeBuffer(n - headroom)
	return append(fitting.bytes[:0], b.bytes[:n]...), fitting, nil
}

func (l *loop) answer(q request, weight int) (alone, stay bool) {
	awaited := q.isAwaited()
	alone = l.readers.took(q, weight, awaited && l.awaited.Add(1) > 1)
	if q.opcode() == opRead {
		size := int64(q.replyData())
		_ = l.replies.Acquire(context.Background(), size) // which only its context can fail
		defer l.replies.Release(size)
	}
	room := takeBuffer(q.replyData())
	defer room.giveBack()
	reply := l.handle(q, room.bytes)
	if awaited {
		l.awaited.Add(-1)
	}
	keptOthersWaiting := alone && awaited && l.hasRequest() // asked before the reply can bring the next
	if len(reply) > 0 {
		if _, err := syscall.Write(l.device, reply); err != nil {
			l.handler.log.Debug("the kernel did not take a reply", "opcode", q.opcode(), "error", err)
		}
	}
	return alone, l.readers.done(weight, keptOthersWaiting)
}

// handle returns the reply, which is empty if the request takes none.
func (l *loop) handle(q request, room []byte) []byte {
	n, status := l.protocol.HandleRequest([][]byte{q}, [][]byte{room})
	if !status.Ok() {
		refusal := gofuse.OutHeader{Status: -int32(status), Unique: q.id()}
		refusal.Length = uint32(binary.Size(refusal))
		n, _ = binary.Encode(room, binary.NativeEndian, refusal) // its size is fixed
	}
	return room[:n]
}
