package main

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"

	"github.com/coppicefs/coppice/internal/relay"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// localProxy is the proxy's address for commands. The agent relays from there to the host, so that it can reset the
// connections that a pause has cut off.
var localProxy = netip.MustParseAddrPort("127.0.0.1:3128")

func (a *agent) relayToProxy(near net.Conn) {
	vm := a.thisVM()
	far, err := new(net.Dialer).DialContext(vm, "tcp", guest.ProxyAddress.String())
	if err != nil {
		return
	}
	defer far.Close()
	defer context.AfterFunc(vm, func() {
		relay.Reset(near)
		relay.Reset(far)
	})()
	relay.Both(near, far)
}

// errRelayed says that a call's connection has carried a port's bytes, and so takes no result.
var errRelayed = errors.New("the connection was relayed")

// relayToPort connects a call to a port on either of the guest's loopback addresses.
func relayToPort(c *call, port uint16) error {
	if port == localProxy.Port() { // It would lend a visitor the sandbox's egress rules and secrets.
		return refuse(syscall.EACCES, "port %d is the sandbox's own proxy", port)
	}
	for _, host := range []netip.Addr{localProxy.Addr(), netip.IPv6Loopback()} {
		server, err := net.Dial("tcp", netip.AddrPortFrom(host, port).String())
		if err != nil {
			continue
		}
		if c.Send(guest.KindStarted, nil) == nil {
			relay.Both(c.Conn.Conn, server)
		}
		_ = server.Close()
		return errRelayed
	}
	return refuse(syscall.ECONNREFUSED, "nothing is listening on port %d", port)
}
