package guest

import (
	"fmt"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"
)

// BringUp gives a network interface of the calling thread's namespace an address, and starts it.
func BringUp(name string, address netip.Addr, prefixBits int) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	request, err := unix.NewIfreq(name)
	if err != nil {
		return err
	}
	set := func(what uint, value []byte) error {
		if err := request.SetInet4Addr(value); err != nil {
			return err
		}
		return unix.IoctlIfreq(fd, what, request)
	}
	if err := set(unix.SIOCSIFADDR, address.AsSlice()); err != nil {
		return fmt.Errorf("set the address of %s: %w", name, err)
	}
	if err := set(unix.SIOCSIFNETMASK, net.CIDRMask(prefixBits, 32)); err != nil {
		return fmt.Errorf("set the netmask of %s: %w", name, err)
	}
	request.SetUint16(unix.IFF_UP)
	if err := unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request); err != nil {
		return fmt.Errorf("bring up %s: %w", name, err)
	}
	return nil
}

// LinkBits is the prefix length of the link between a guest and its host.
const LinkBits = 30
