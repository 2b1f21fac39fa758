package attach

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/mdlayher/genetlink"
	"github.com/mdlayher/netlink"

	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/host/descriptor"
	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/vfs"
)

// These describe the kernel's netlink family for NBD. They are named as in linux/nbd-netlink.h.
const (
	cmdConnect     = 1
	cmdDisconnect  = 2
	cmdReconfigure = 3

	attrIndex       = 1
	attrSize        = 2
	attrBlockSize   = 3
	attrTimeout     = 4
	attrServerFlags = 5
	attrSockets     = 7
	attrBackend     = 10

	sockItem = 1
	sockFD   = 1
)

const (
	nbdConnections = 4
	listenTime     = 500 * time.Millisecond
)

// askNBD sends one command, and returns the index in any reply.
func askNBD(command uint8, encode func(*netlink.AttributeEncoder)) (index uint32, err error) {
	conn, family, err := kernel.DialNBD()
	if err != nil {
		return 0, err
	}
	defer func() { _ = conn.Close() }()
	attributes := netlink.NewAttributeEncoder()
	encode(attributes)
	data, err := attributes.Encode()
	if err != nil {
		return 0, err
	}
	flags := netlink.Request
	if command != cmdConnect { // Only that command has a reply.
		flags |= netlink.Acknowledge
	}
	replies, err := conn.Execute(
		genetlink.Message{Header: genetlink.Header{Command: command, Version: family.Version}, Data: data},
		family.ID,
		flags,
	)
	if err != nil || command != cmdConnect {
		return 0, err
	}
	reply, err := netlink.NewAttributeDecoder(replies[0].Data)
	if err != nil || !reply.Next() || reply.Type() != attrIndex {
		return 0, errors.Join(errors.New("the kernel did not say which device it chose"), err)
	}
	return reply.Uint32(), reply.Err()
}

type nbdDriver struct {
	folder *folder
	device device
	image  vfs.File
	server *kernelServer

	suspended []connectionState
}

func (a *Attachment) connectNBD(image vfs.Attr) error {
	file, err := a.session.Open(image.Ino, !a.info.ReadOnly)
	if err != nil {
		return err
	}
	driver := &nbdDriver{folder: a.folder, image: file}
	a.driver = driver
	// The kernel may fail to listen on several connections, so the last attempt uses only one, which always works.
	for _, connections := range []int{nbdConnections, nbdConnections, nbdConnections, 1} {
		ours, theirs, err := socketPairs(connections)
		kernel := serveKernel(file, ours...)
		if err == nil {
			driver.device, err = a.configureNBD(image.Size, theirs)
		}
		for _, f := range theirs {
			_ = f.Close() // The kernel has its own reference.
		}
		if err != nil {
			return err
		}
		if connections == 1 || kernel.listens(listenTime) {
			a.device, driver.server = driver.device, kernel
			go a.failWithConnections(kernel)
			break
		}
		if err := a.folder.disconnect(driver.device); err != nil {
			return err
		}
	}
	return nil
}

func (a *Attachment) failWithConnections(server *kernelServer) {
	if err := server.wait(); err != nil {
		a.session.Fail(fmt.Errorf("the kernel dropped a connection: %w", err))
	}
}

// configureNBD connects a device to the sockets. It names no device, so the kernel picks a free one under its own lock,
// or makes one.
func (a *Attachment) configureNBD(size int64, sockets []*os.File) (device, error) {
	index, err := askNBD(cmdConnect, func(e *netlink.AttributeEncoder) {
		e.Uint64(attrSize, uint64(size))
		e.Uint64(attrBlockSize, sectorSize)
		e.Uint64(attrTimeout, uint64(kernelTimeout(a.opts.Patience).Seconds()))
		e.Uint64(attrServerFlags, kernelFlags(a.info.ReadOnly))
		e.String(attrBackend, a.folder.backend())
		e.Nested(attrSockets, func(list *netlink.AttributeEncoder) error {
			for _, f := range sockets {
				list.Nested(sockItem, func(item *netlink.AttributeEncoder) error {
					item.Uint32(sockFD, uint32(f.Fd()))
					return nil
				})
			}
			return nil
		})
	})
	if err != nil {
		return "", errs.New(vfs.ErrNoSpace, "the kernel gave no free NBD device (%w); detach another", err)
	}
	return device(fmt.Sprint("nbd", index)), nil
}

// kernelTimeout returns the kernel's timeout for a request. It leaves the request time to wait in the kernel's queue
// before the patience starts to run, so that the patience always runs out first.
func kernelTimeout(patience time.Duration) time.Duration {
	const longest = 7 * 24 * time.Hour // The kernel counts its ticks in 32 bits.
	return 2*min(patience, longest) + 30*time.Second
}

func socketPairs(n int) (ours []*net.UnixConn, theirs []*os.File, err error) {
	for range n {
		near, far, err := descriptor.SocketPair()
		if err != nil {
			return ours, theirs, err
		}
		ours, theirs = append(ours, near), append(theirs, far)
	}
	return ours, theirs, nil
}

func (d device) nbdIndex() uint32 {
	index, _ := strconv.Atoi(strings.TrimPrefix(string(d), "nbd")) // The kernel's names always have a number.
	return uint32(index)
}

func (n *nbdDriver) resize(size int64) error {
	_, err := askNBD(cmdReconfigure, func(e *netlink.AttributeEncoder) {
		e.Uint32(attrIndex, n.device.nbdIndex())
		e.String(attrBackend, n.folder.backend())
		e.Uint64(attrSize, uint64(size))
	})
	return err
}

func (n *nbdDriver) release(inUse bool) error {
	err := n.folder.disconnect(n.device)
	if !inUse { // An image that is left open is listed as interrupted in the resume report.
		err = cmp.Or(err, n.image.Close())
	}
	return err
}

func disconnectNBD(d device) error {
	_, err := askNBD(cmdDisconnect, func(e *netlink.AttributeEncoder) { e.Uint32(attrIndex, d.nbdIndex()) })
	return err
}
