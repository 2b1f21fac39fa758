package nbd

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/engine"
)

// Device is a disk whose every call may wait for a network. Its methods are those of engine.File, and it checks its own bounds.
type Device interface {
	io.ReaderAt
	Write(p []byte, offset int64, opts engine.WriteOptions) error
	Punch(offset, n int64) error
	Sync() error
}

// kernelQueue is how many requests Linux keeps waiting on one connection.
const kernelQueue = 128

// KernelFlags are the transmission flags to give a kernel whose connections ServeKernel has.
func KernelFlags(readOnly bool) uint64 {
	if readOnly {
		return flagHasFlags | flagCanMultiConn | flagReadOnly
	}
	return flagHasFlags | flagCanMultiConn | flagSendFlush | flagSendFUA | flagSendTrim | flagSendWriteZeroes
}

// ServeKernel serves the connections of one of the kernel's devices, which have no handshake, and runs their requests
// concurrently. When one ends it closes them all, since the kernel would send its requests again on the others, and the
// first tries could then land after later writes. It returns nil if the kernel disconnected.
func ServeKernel(disk Device, conns ...net.Conn) error {
	ctx, end := context.WithCancelCause(context.Background())
	buffers := &bufferPool{budget: semaphore.NewWeighted(MaxRequest)}
	for _, conn := range conns {
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		k := &kernelConnection{disk: disk, conn: conn, in: bufio.NewReader(conn), buffers: buffers}
		k.running.SetLimit(kernelQueue)
		go func() { end(k.run(ctx)) }()
	}
	defer end(nil)
	if <-ctx.Done(); errors.Is(context.Cause(ctx), errDisconnected) {
		return nil
	}
	return context.Cause(ctx)
}

var errDisconnected = errors.New("the kernel disconnected")

type kernelConnection struct {
	disk    Device
	conn    net.Conn
	in      *bufio.Reader
	buffers *bufferPool
	running errgroup.Group
	sending sync.Mutex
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
	if _, err := parts.WriteTo(k.conn); err != nil {
		_ = k.conn.Close() // which ends run
	}
}
