package nbd

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/engine"
)

// Device is a disk whose every call may wait for a network. Its methods are those of engine.File, and it checks its own bounds.
type Device interface {
	io.ReaderAt
	Write(p []byte, offset int64, opts engine.WriteOptions) error
	Punch(offset, n int64) error
	Sync() error
}

const (
	// kernelQueue is how many requests Linux keeps waiting on one connection.
	kernelQueue = 128
	// kernelBuffers bounds the memory of one device's requests, since a process may have hundreds of devices.
	kernelBuffers = 2 << 20
)

// KernelFlags are the transmission flags to give a kernel whose connections are given to ServeKernel.
func KernelFlags(readOnly bool) uint64 {
	if readOnly {
		return flagHasFlags | flagCanMultiConn | flagReadOnly
	}
	return flagHasFlags | flagCanMultiConn | flagSendFlush | flagSendFUA | flagSendTrim | flagSendWriteZeroes
}

// Kernel serves the connections of one of the kernel's devices, which have no handshake, and runs their requests concurrently.
type Kernel struct {
	conns []*kernelConnection
	ended context.Context
	end   context.CancelCauseFunc
}

var errDisconnected = errors.New("the kernel disconnected")

// ServeKernel serves Unix sockets in the background. When one ends it closes them all, since the kernel would send its requests
// again on the others, and the first tries could then land after later writes.
func ServeKernel(disk Device, conns ...*net.UnixConn) *Kernel {
	k, buffers := &Kernel{}, newBufferPool(kernelBuffers)
	k.ended, k.end = context.WithCancelCause(context.Background())
	for _, conn := range conns {
		context.AfterFunc(k.ended, func() { _ = conn.Close() })
		c := &kernelConnection{disk: disk, conn: conn, in: bufio.NewReader(conn), buffers: buffers, sentAhead: 1}
		c.running.SetLimit(kernelQueue)
		if _, err := conn.Write(appendSimpleHead(nil, request{}, 0)[:c.sentAhead]); err != nil {
			k.end(err)
		}
		k.conns = append(k.conns, c)
		go func() { k.end(c.run(k.ended)) }()
	}
	return k
}

// Listens reports whether the kernel begins to read replies on every connection, within a time. A kernel that is slow to start
// threads hands all of them to its one rescuer, which never gets past the first. Requests on the rest would wait for ever.
func (k *Kernel) Listens(within time.Duration) bool {
	deadline := time.Now().Add(within)
	for _, c := range k.conns {
		for pause := 50 * time.Microsecond; c.hasUnread(); pause = min(2*pause, within/16) {
			if time.Now().After(deadline) {
				return false
			}
			time.Sleep(pause)
		}
	}
	return true
}

// Wait returns once the connections have ended: nil if the kernel disconnected.
func (k *Kernel) Wait() error {
	if <-k.ended.Done(); errors.Is(context.Cause(k.ended), errDisconnected) {
		return nil
	}
	return context.Cause(k.ended)
}

type kernelConnection struct {
	disk    Device
	conn    *net.UnixConn
	in      *bufio.Reader
	buffers *bufferPool
	running errgroup.Group

	sending sync.Mutex
	// sentAhead is how much of the next reply has been sent. Every reply starts alike, and that byte shows whether anyone reads.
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
	var head [requestSize]byte
	for {
		if _, err := io.ReadFull(k.in, head[:]); err != nil {
			return err
		}
		r, ok := parseRequest(head[:])
		carried := 0
		if r.command == cmdRead || r.command == cmdWrite {
			carried = int(r.length)
		}
		if !ok || carried > MaxRequest {
			return fmt.Errorf("the kernel sent a malformed request: %+v", r)
		} else if r.command == cmdDisconnect {
			_, _ = io.Copy(io.Discard, k.in) // it says so on each connection, and then shuts them down
			return errDisconnected
		}
		data, giveBack, err := k.buffers.lend(ctx, carried)
		if err == nil && r.command == cmdWrite {
			_, err = io.ReadFull(k.in, data)
		}
		if err != nil {
			return err
		}
		k.running.Go(func() error {
			defer giveBack()
			k.reply(r, data, k.carryOut(r, data))
			return nil
		})
	}
}

func (k *kernelConnection) carryOut(r request, data []byte) (err error) {
	switch offset := int64(r.offset); r.command {
	case cmdRead:
		_, err = k.disk.ReadAt(data, offset)
	case cmdWrite:
		const piece = 1 << 20 // the most that a remote session takes at once
		for done := 0; done < len(data) && err == nil; done += piece {
			err = k.disk.Write(data[done:min(done+piece, len(data))], offset+int64(done), engine.WriteOptions{})
		}
	case cmdTrim, cmdWriteZeroes:
		err = k.disk.Punch(offset, int64(r.length))
	case cmdFlush:
	default:
		err = engine.ErrInvalid
	}
	if err == nil && (r.command == cmdFlush || r.flags&cmdFlagFUA != 0) {
		err = k.disk.Sync()
	}
	return err
}

func (k *kernelConnection) reply(r request, data []byte, err error) {
	parts := net.Buffers{appendSimpleHead(nil, r, 0)}
	if err != nil {
		parts[0] = appendSimpleHead(nil, r, errorCode(err))
	} else if r.command == cmdRead {
		parts = append(parts, data)
	}
	k.sending.Lock()
	defer k.sending.Unlock()
	parts[0], k.sentAhead = parts[0][k.sentAhead:], 0
	if _, err := parts.WriteTo(k.conn); err != nil {
		_ = k.conn.Close() // which ends run
	}
}
