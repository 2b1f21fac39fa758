package attach

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
	"github.com/coppicefs/coppice/vfs"
)

const (
	// kernelQueue is how many requests Linux keeps waiting on one connection.
	kernelQueue = 128
	// kernelBuffers bounds the memory of one device's requests, since a process may have hundreds of devices.
	kernelBuffers = 2 << 20
)

// kernelFlags returns the transmission flags for a device whose connections serveKernel serves.
func kernelFlags(readOnly bool) uint64 {
	if readOnly {
		return nbdwire.FlagHasFlags | nbdwire.FlagCanMultiConn | nbdwire.FlagReadOnly
	}
	return nbdwire.FlagHasFlags | nbdwire.FlagCanMultiConn | nbdwire.FlagSendFlush | nbdwire.FlagSendFUA |
		nbdwire.FlagSendTrim | nbdwire.FlagSendWriteZeroes
}

// kernelServer serves the connections of one of the kernel's devices, which have no handshake, and runs their requests
// concurrently.
type kernelServer struct {
	conns []*kernelConnection
	ended context.Context
	end   context.CancelCauseFunc
}

var errDisconnected = errors.New("the kernel disconnected")

// serveKernel serves a disk on the connections, in the background. When one connection ends it closes them all.
// Otherwise the kernel would send that one's requests again on the others, and the first attempts, which may be waiting
// for the network, could land after later writes.
func serveKernel(disk vfs.File, conns ...*net.UnixConn) *kernelServer {
	k := newKernelServer(disk, conns, make([]connectionState, len(conns)))
	for _, c := range k.conns {
		c.sentAhead = 1
		if _, err := c.conn.Write(nbdwire.AppendSimpleHead(nil, nbdwire.Request{}, 0)[:c.sentAhead]); err != nil {
			k.end(err)
		}
	}
	k.start()
	return k
}

// newKernelServer returns a server that goes on with each connection from its state, once it is started.
func newKernelServer(disk vfs.File, conns []*net.UnixConn, states []connectionState) *kernelServer {
	k, buffers := &kernelServer{}, nbdwire.NewBufferBudget(kernelBuffers)
	k.ended, k.end = context.WithCancelCause(context.Background())
	for i, conn := range conns {
		context.AfterFunc(k.ended, func() { _ = conn.Close() })
		c := &kernelConnection{disk: disk, conn: conn, buffers: buffers, sentAhead: states[i].SentAhead}
		c.in = bufio.NewReader(io.MultiReader(bytes.NewReader(states[i].Unread), conn))
		_, _ = c.in.Peek(len(states[i].Unread)) // This moves them to the buffer, where a suspension looks for them.
		c.running.SetLimit(kernelQueue)
		k.conns = append(k.conns, c)
	}
	return k
}

func (k *kernelServer) start() {
	for _, c := range k.conns {
		go func() { k.end(c.run(k.ended)) }()
	}
}

// listens reports whether the kernel begins to read replies on every connection within the given time. A kernel that is
// slow to start threads hands all the connections to its one rescuer thread, which never gets past the first. Requests
// on the others would wait for ever.
func (k *kernelServer) listens(within time.Duration) bool {
	deadline := time.Now().Add(within)
	for _, c := range k.conns {
		delays := backoff.Backoff{First: 50 * time.Microsecond, Max: within / 16}
		for c.hasUnread() {
			if time.Now().After(deadline) {
				return false
			}
			time.Sleep(delays.Next())
		}
	}
	return true
}

// wait returns once the connections have ended. It returns nil if the kernel disconnected in an orderly way.
func (k *kernelServer) wait() error {
	<-k.ended.Done()
	if errors.Is(context.Cause(k.ended), errDisconnected) {
		return nil
	}
	return context.Cause(k.ended)
}

type kernelConnection struct {
	disk    vfs.File
	conn    *net.UnixConn
	in      *bufio.Reader
	buffers *nbdwire.BufferBudget
	running errgroup.Group

	suspension atomic.Pointer[suspension] // set while the connection must take no new request

	sending sync.Mutex
	// sentAhead is how many bytes of the next reply have been sent already. Every reply starts with the same byte,
	// which is sent early to learn whether the kernel is reading.
	sentAhead int
}

func (k *kernelConnection) hasUnread() bool {
	unread := 1
	if raw, err := k.conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { unread, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) })
	}
	return unread > 0
}

func (k *kernelConnection) run(ctx context.Context) error {
	var head [nbdwire.RequestSize]byte
	for {
		if err := k.awaitRequest(ctx); err != nil {
			return err
		}
		_, _ = k.in.Read(head[:]) // It is in the buffer.
		r, ok := nbdwire.ParseRequest(head[:])
		carried := 0
		if r.Command == nbdwire.CmdRead || r.Command == nbdwire.CmdWrite {
			carried = int(r.Length)
		}
		if !ok || carried > vfs.MaxWrite {
			return fmt.Errorf("the kernel sent a malformed request: %+v", r)
		}
		if r.Command == nbdwire.CmdDisconnect {
			_, _ = io.Copy(io.Discard, k.in) // The kernel sends this on each connection, and then closes them.
			return errDisconnected
		}
		data, giveBack, err := k.buffers.Lend(ctx, carried)
		if err == nil && r.Command == nbdwire.CmdWrite {
			err = k.readPayload(data)
		}
		if err != nil {
			return err
		}
		k.running.Go(func() error {
			defer giveBack()
			k.reply(r, data, k.execute(r, data))
			return nil
		})
	}
}

func (k *kernelConnection) execute(r nbdwire.Request, data []byte) (err error) {
	switch offset := int64(r.Offset); r.Command {
	case nbdwire.CmdRead:
		_, err = k.disk.ReadAt(data, offset)
	case nbdwire.CmdWrite:
		const piece = 1 << 20 // A remote session takes no more than this in one write.
		for done := 0; done < len(data) && err == nil; done += piece {
			err = k.disk.Write(data[done:min(done+piece, len(data))], offset+int64(done), vfs.WriteOptions{})
		}
	case nbdwire.CmdTrim, nbdwire.CmdWriteZeroes:
		if r.Command == nbdwire.CmdWriteZeroes && r.Flags&nbdwire.CmdFlagNoHole != 0 {
			err = k.disk.Allocate(offset, int64(r.Length), vfs.AllocateOptions{Zero: true})
		} else {
			err = k.disk.Punch(offset, int64(r.Length))
		}
	case nbdwire.CmdFlush:
	default:
		err = vfs.ErrInvalid
	}
	if err == nil && r.WantsSync() {
		err = k.disk.Sync()
	}
	return err
}

func (k *kernelConnection) reply(r nbdwire.Request, data []byte, err error) {
	parts := net.Buffers{nbdwire.AppendSimpleHead(nil, r, 0)}
	if err != nil {
		parts[0] = nbdwire.AppendSimpleHead(nil, r, nbdwire.ErrorCode(err))
	} else if r.Command == nbdwire.CmdRead {
		parts = append(parts, data)
	}
	k.sending.Lock()
	defer k.sending.Unlock()
	parts[0], k.sentAhead = parts[0][k.sentAhead:], 0
	if _, err := parts.WriteTo(k.conn); err != nil {
		_ = k.conn.Close() // Closing the connection makes run return.
	}
}
