package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strconv"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/relay"
	"github.com/coppicefs/coppice/internal/socket"
)

func parsePort(text string) (uint16, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, fmt.Errorf("a port is a number from 1 to 65535, not %q", text)
	}
	return uint16(port), nil
}

func (a *app) sandboxForward() *cobra.Command {
	var address string
	cmd := &cobra.Command{
		Use:   "forward NAME PORT",
		Short: "Reach a TCP port of a sandbox from this machine",
		Long: `Listens on this machine until it is interrupted, and joins each connection to a port on the guest's
loopback address. A connection resumes a sandbox that is paused. Anyone who can connect to the listener
reaches that port with your rights.`,
		Example: "  coppice sandbox forward box 8000 &\n  curl http://127.0.0.1:8000",
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, name := cmd.Context(), args[0]
			port, _ := parsePort(args[1])
			if _, err := a.client.GetSandbox(ctx, &coppicev1.GetSandboxRequest{Name: name}); err != nil {
				return err
			}
			l, err := new(net.ListenConfig).Listen(ctx, "tcp", cmp.Or(address, "127.0.0.1:"+args[1]))
			if err != nil {
				return err
			}
			defer func() { _ = l.Close() }()
			err = a.print(map[string]any{"address": l.Addr().String()}, func(p page) {
				p.linef("Forwarding %s to port %d of %s.", l.Addr(), port, name)
			})
			if err != nil {
				return err
			}
			socket.Serve(ctx, l, slog.Default(), func(ctx context.Context, near net.Conn) {
				defer near.Close()
				far, err := a.client.DialSandbox(ctx, name, port)
				if err != nil {
					fmt.Fprintln(os.Stderr, "coppice:", printable(err.Error()))
					relay.Reset(near)
					return
				}
				defer far.Close()
				defer context.AfterFunc(ctx, func() { _ = far.Close() })()
				relay.Both(near, far)
			})
			return nil
		},
	}
	cmd.Flags().StringVar(&address, "local", "", "listen on this `address` (default 127.0.0.1:PORT)")
	return a.takes(cmd, sandboxArg, arg{check: func(text string) error { _, err := parsePort(text); return err }})
}
