package fuse

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/internal/spin"
)

// spinTime is how long a reader stays awake after a reply, while a program is sending one request straight after
// another.
const spinTime = 50 * time.Microsecond

// These bound the memory of a mount's unanswered requests, in multiples of its largest request.
const (
	// maxWriteBuffers bounds the data that requests bring. At the limit, no request is read until one is answered.
	maxWriteBuffers = 32
	// maxReadBuffers bounds the data of replies to reads. It is what the kernel's own queue allows for read-ahead.
	maxReadBuffers = maxBackground
)

// loop carries requests from a mount's device to go-fuse's parser, and the replies back. It replaces the loop of
// go-fuse's Server, which always keeps spare readers and so is slower for a program that waits for each reply.
type loop struct {
	fd         int // the device's descriptor, which stays open until serve has returned
	device     *device
	protocol   *gofuse.ProtocolServer
	handler    *handler
	maxRequest int
	readers    readers
	replies    *semaphore.Weighted // counts the bytes of replies to reads
	awaited    atomic.Int32        // counts the unanswered requests that a program is waiting for
	gate       gate
	waits      lockWaits

	init     request // the kernel's first request
	features uint64  // the flags of the reply to it
}

// newLoop returns a loop that will not agree to the refused features.
func newLoop(dev *device, h *handler, opts Options, refused uint64) *loop {
	l := &loop{fd: dev.fd, device: dev, handler: h, maxRequest: opts.maxRequest()}
	h.expireAttrs = dev.expireAttrs
	l.readers.read = l.read
	l.readers.budget = maxWriteBuffers * l.maxRequest
	l.replies = semaphore.NewWeighted(maxReadBuffers * int64(l.maxRequest))
	l.protocol = gofuse.NewProtocolServer(echoHandler{h}, &gofuse.MountOptions{
		MaxWrite: l.maxRequest, MaxBackground: maxBackground, DisabledCapabilities: refused,
		EnableLocks: true, EnableSymlinkCaching: true, ExplicitDataCacheControl: true,
		ExtraCapabilities: capabilities,
		Logger:            slog.NewLogLogger(opts.Log.Handler(), slog.LevelDebug),
		// After a panic the trees in memory cannot be trusted, but the journal can, so the process must end.
		PanicHandler: func(cause any) gofuse.Status { panic(cause) },
	})
	return l
}

// handshake answers the kernel's first request, INIT, which settles the protocol's version and features.
func (l *loop) handshake() error {
	q, err := l.receive()
	if err != nil {
		return fmt.Errorf("read the kernel's first request: %w", err)
	}
	defer buffers.Put(q)
	reply, err := l.negotiate(q)
	if err != nil {
		return err
	}
	if _, err := syscall.Write(l.fd, reply); err != nil {
		return fmt.Errorf("answer the kernel's first request: %w", err)
	}
	return nil
}

// negotiate gives the parser an INIT request, and returns its reply.
func (l *loop) negotiate(init request) ([]byte, error) {
	const flagsAt, moreFlagsAt = 16 + 12, 16 + 32 // in struct fuse_init_out, past the header
	out := make([]byte, headroom)
	reply := l.handle(init, out)
	if replyFailed(reply) {
		return nil, errors.New("this kernel's version of the FUSE protocol is not supported")
	}
	low, high := binary.NativeEndian.Uint32(out[flagsAt:]), binary.NativeEndian.Uint32(out[moreFlagsAt:])
	l.init, l.features = slices.Clone(init), uint64(high)<<32|uint64(low)
	return reply, nil
}

// serve returns once the kernel has let go of the mount, and every request has been answered.
func (l *loop) serve() { l.readers.run() }

// read is one reader. It answers requests until the mount ends or has no more need of it.
func (l *loop) read() {
	for stay, hurried := true, false; stay; {
		stay = l.gate.enter()
		if stay {
			stay, hurried = l.readOne(hurried)
		}
		l.gate.leave()
	}
}

// readOne answers one request. It reports whether the reader should take another, and whether that is likely to come
// at once.
func (l *loop) readOne(expected bool) (stay, hurried bool) {
	began := time.Now()
	if expected {
		spin.Await(l.fd, began.Add(spinTime))
	}
	q, err := l.receive()
	if errors.Is(err, syscall.EAGAIN) { // The loop is being drained.
		return true, false
	}
	if err != nil {
		l.end(err)
		return false, false
	}
	defer buffers.Put(q)
	soon := time.Since(began) < 2*spinTime // The second spinTime allows for a wake-up.
	alone, stay := l.answer(q, cap(q)-headroom)
	return stay, alone && soon
}

func (l *loop) end(cause error) {
	if errors.Is(cause, syscall.ENODEV) {
		l.handler.unmounted()
	} else {
		l.handler.log.Error("cannot read the kernel's requests, so the mount will fail; unmount it and mount it again",
			"error", cause)
	}
}

// receive waits for a request, and returns it in a buffer that the caller must put back. All but the largest requests
// are copied to a buffer that fits them, so that many can wait for locks or for a bucket.
func (l *loop) receive() (request, error) {
	b := buffers.Get(l.maxRequest)
	n, err := syscall.Read(l.fd, b)
	for errors.Is(err, syscall.EINTR) || errors.Is(err, syscall.ENOENT) { // ENOENT: the kernel withdrew a request.
		n, err = syscall.Read(l.fd, b)
	}
	if err != nil {
		return nil, err
	}
	if n-headroom > l.maxRequest/8 {
		return b[:n], nil
	}
	defer buffers.Put(b)
	fitting := buffers.Get(max(n-headroom, 0))
	return append(fitting[:0], b[:n]...), nil
}

// answer handles a request whose buffer holds weight bytes. It reports whether requests have been coming one at a
// time, and whether this reader should take another.
func (l *loop) answer(q request, weight int) (alone, stay bool) {
	awaited, overlaps := q.isAwaited(), false
	if awaited {
		overlaps = l.awaited.Add(1) > 1
	}
	alone = l.readers.took(q, weight, overlaps)
	if q.opcode() == opRead {
		size := int64(q.replyData())
		_ = l.replies.Acquire(context.Background(), size) // It fails only if its context ends.
		defer l.replies.Release(size)
	}
	out := buffers.Get(q.replyData())
	defer buffers.Put(out)
	var reply []byte
	if q.opcode() == opSetLkw {
		reply = l.awaitLock(q, out)
	} else {
		reply = l.handle(q, out)
	}
	if awaited {
		l.awaited.Add(-1)
	}
	keptOthersWaiting := alone && awaited && spin.Readable(l.fd) // The reply may bring the next request.
	l.reply(q, reply)
	return alone, l.readers.done(weight, keptOthersWaiting)
}

func (l *loop) reply(q request, reply []byte) {
	if len(reply) == 0 {
		return
	}
	if _, err := syscall.Write(l.fd, reply); err != nil {
		l.handler.log.Debug("the kernel did not take a reply", "opcode", q.opcode(), "error", err)
	}
}

// handle writes the reply into out and returns it. It is empty if the request takes none.
func (l *loop) handle(q request, out []byte) []byte {
	n, status := l.protocol.HandleRequest([][]byte{q.forParser()}, [][]byte{out})
	if !status.Ok() {
		refusal := gofuse.OutHeader{Status: -int32(status), Unique: q.id()}
		refusal.Length = uint32(binary.Size(refusal))
		n, _ = binary.Encode(out, binary.NativeEndian, refusal) // A struct of fixed size always encodes.
	}
	return out[:n]
}
