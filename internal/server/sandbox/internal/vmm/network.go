package vmm

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

const tapName, tunDevice = "tap0", "/dev/net/tun"

// Network is a network namespace with one link, to a guest. It lasts until it is closed and no process or socket is
// left in it.
type Network struct{ namespace *os.File }

// NewNetwork creates a Network. It needs CAP_SYS_ADMIN and CAP_NET_ADMIN.
func NewNetwork() (*Network, error) {
	n := &Network{}
	err := inNamespace(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		if n.namespace, err = os.Open(ownNamespace); err != nil {
			return err
		}
		if err := setOnTap(unix.TUNSETPERSIST, 1); err != nil {
			return err
		}
		return guest.BringUp(tapName, guest.ProxyAddress.Addr(), guest.LinkBits)
	})
	if err != nil {
		n.Close()
		return nil, fmt.Errorf("make the sandbox's network: %w", err)
	}
	return n, nil
}

const ownNamespace = "/proc/thread-self/ns/net"

// inNamespace moves the calling thread to another network namespace with enter, runs work, and moves the thread back.
// Work must use no other goroutine.
func inNamespace(enter, work func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	own, err := os.Open(ownNamespace)
	if err != nil {
		return err
	}
	defer own.Close()
	if err := enter(); err != nil {
		return err
	}
	defer func() {
		if err := enterNamespace(own); err != nil {
			panic(fmt.Errorf("a thread cannot leave a sandbox's network: %w", err))
		}
	}()
	return work()
}

func enterNamespace(namespace *os.File) error {
	raw, err := namespace.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = unix.Setns(int(fd), unix.CLONE_NEWNET) })
	return cmp.Or(controlErr, err)
}

func (n *Network) inside(work func() error) error {
	return inNamespace(func() error { return enterNamespace(n.namespace) }, work)
}

// setOnTap changes a setting of the tap device, which it makes if need be, and leaves it free for a VMM to open. No
// process may start meanwhile: it would have a copy of the descriptor until its exec, and the device would be busy.
func setOnTap(request uint, value int) error {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	tap, err := openTap()
	if err != nil {
		return err
	}
	defer tap.Close()
	return unix.IoctlSetInt(int(tap.Fd()), request, value)
}

// openTap opens the tap device. The calling thread must be in the VM's namespace.
func openTap() (*os.File, error) {
	fd, err := unix.Open(tunDevice, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: tunDevice, Err: err}
	}
	tap := os.NewFile(uintptr(fd), tapName)
	request, _ := unix.NewIfreq(tapName) // This fails only for a long name.
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		_ = tap.Close()
		return nil, fmt.Errorf("open the sandbox's tap device: %w", err)
	}
	return tap, nil
}

// ListenForProxy returns the one listener that the guest can reach.
func (n *Network) ListenForProxy() (l net.Listener, err error) {
	err = n.inside(func() error {
		l, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(guest.ProxyAddress))
		return err
	})
	return l, err
}

// DialGuest makes one attempt to connect to an address of the guest.
func (n *Network) DialGuest(ctx context.Context, address netip.AddrPort) (conn net.Conn, err error) {
	err = n.inside(func() error {
		conn, err = (&net.Dialer{KeepAlive: -1}).DialContext(ctx, "tcp4", address.String())
		return err
	})
	return conn, err
}

// Close releases the namespace.
func (n *Network) Close() { _ = n.namespace.Close() }
