package guest

import (
	"cmp"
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
		return cmp.Or(request.SetInet4Addr(value), unix.IoctlIfreq(fd, what, request))
	}
	err = cmp.Or(set(unix.SIOCSIFADDR, address.AsSlice()), set(unix.SIOCSIFNETMASK, net.CIDRMask(prefixBits, 32)))
	request.SetUint16(unix.IFF_UP)
	if err = cmp.Or(err, unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request)); err != nil {
		return fmt.Errorf("bring up %s: %w", name, err)
	}
	return nil
}

// LinkBits is the prefix length of the link between a guest and its host.
const LinkBits = 30
