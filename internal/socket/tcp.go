package socket

import (
	"context"
	"errors"
	"net"
	"net/netip"

	"github.com/coppicefs/coppice/internal/errs"
)

// ErrAddress is the error for an address that retrying cannot make usable.
var ErrAddress = errors.New("the address cannot be used")

// IsLoopback reports whether a host is this machine beyond doubt.
func IsLoopback(host string) bool {
	ip, _ := netip.ParseAddr(host)
	return host == "localhost" || ip.IsLoopback()
}

// ListenTCP listens on HOST:PORT. Unless safe is set, the host must be a loopback address.
func ListenTCP(ctx context.Context, address string, safe bool) (net.Listener, error) {
	host, port, err := net.SplitHostPort(address)
	if err == nil {
		_, err = net.DefaultResolver.LookupPort(ctx, "tcp", port)
	}
	if err != nil {
		return nil, errs.New(ErrAddress,
			"%q is not an address: write it like 127.0.0.1:7070, or :7070 for every interface", address)
	}
	if !safe && !IsLoopback(host) {
		return nil, errs.New(ErrAddress,
			"%s can be reached from other machines, so it needs --tls-cert and --tls-key, or --insecure", address)
	}
	return new(net.ListenConfig).Listen(ctx, "tcp", address)
}
