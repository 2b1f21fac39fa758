// Coppice serves and manages disks that checkpoint and branch in constant time.
package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/mountd"
	"github.com/coppicefs/coppice/internal/host/supervise"
)

const (
	exitFailure = 1
	exitUsage   = 2

	// shortLivedGC lets most commands end before their first garbage collection. Long-running commands set their own.
	shortLivedGC = 400
)

func main() {
	if len(os.Args) == 4 && os.Args[1] == supervise.GuardArg {
		supervise.Guard(os.Args[2], os.Args[3])
		return
	}
	if len(os.Args) == 3 && os.Args[1] == mountd.GuardArg {
		mountd.Guard(os.Args[2])
		return
	}
	if len(os.Args) > 1 && os.Args[1] == mountd.DaemonArg {
		os.Exit(serveInherited(os.Args[2:]))
	}
	debug.SetGCPercent(shortLivedGC)
	a := &app{}
	root := a.root()
	if isMountHelper(os.Args[0]) {
		args, err := mountHelperArgs(os.Args[1:])
		if err != nil {
			fmt.Fprintln(os.Stderr, "coppice:", printable(err.Error()))
			os.Exit(exitFailure)
		}
		if args == nil {
			return
		}
		root.SetArgs(args)
	}
	cmd, err := root.ExecuteContextC(context.Background())
	if err == nil {
		return
	}
	exit, own := errors.AsType[exitError](err)
	if !errors.Is(exit.error, errAlreadyReported) {
		fmt.Fprintln(os.Stderr, "coppice:", printable(engine.Redact(a.explain(err))))
	}
	if _, usage := errors.AsType[usageError](err); usage || !a.started {
		fmt.Fprintf(os.Stderr, "Run '%s --help' for usage.\n", cmd.CommandPath())
		os.Exit(exitUsage)
	} else if own {
		os.Exit(exit.status)
	}
	os.Exit(exitFailure)
}

// exitError is a failure with an exit status of its own.
type exitError struct {
	error
	status int
}

// errAlreadyReported is the cause of an exitError whose reason has already been printed, perhaps by another program.
var errAlreadyReported = errors.New("the command failed")

// untilSignal returns a context that ends at a signal, for commands that have to clean up. Repeated signals change
// nothing, since timeout(1) sends each signal twice and some supervisors keep sending. Only a Ctrl-C at least a second
// later, which comes from a person, ends the process at once.
func untilSignal(ctx context.Context) context.Context {
	signals := []os.Signal{syscall.SIGINT, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) {
		signals = append(signals, syscall.SIGHUP)
	}
	// Ctrl-C also ends a tee that reads the log, so SIGPIPE must not be fatal. Children would inherit signal.Ignore.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	ctx, _ = signal.NotifyContext(ctx, signals...)
	context.AfterFunc(ctx, func() { time.AfterFunc(time.Second, func() { signal.Reset(syscall.SIGINT) }) })
	return ctx
}

// usageError is a mistake in the command line that shows only once a command has started.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// explain returns the message to show a person for an error.
func (a *app) explain(err error) string {
	if a.noServer(err) {
		return fmt.Sprintf("no server is running on %s, or it has yet to open its store; "+
			"start one with 'coppice serve', or pass its --data", a.target.DataDir)
	}
	if dial, ok := errors.AsType[client.DialError](err); ok {
		return fmt.Sprintf("cannot reach the server: %v", dial)
	}
	if untrusted, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Sprintf(
			"cannot trust the server (%v); check its name, or pass its CA certificate with --ca", untrusted.Err)
	}
	if errors.Is(err, context.Canceled) {
		return "interrupted"
	}
	if remote, ok := errors.AsType[*connect.Error](err); ok {
		if !connect.IsWireError(remote) && remote.Code() == connect.CodeUnimplemented && a.target.Server == "" {
			return "the server runs an earlier release, which lacks this command; in a cluster, upgrade every node"
		}
		if !connect.IsWireError(remote) && a.target.Server != "" {
			return fmt.Sprintf("no usable answer from %s (%s); check its port, and whether it uses TLS",
				a.target.Server, remote.Message())
		}
		if !connect.IsWireError(remote) {
			return fmt.Sprintf("lost the connection to the server (%s); 'coppice status' shows whether it is running",
				remote.Message())
		}
		return strings.Replace(err.Error(), remote.Error(), remote.Message(), 1)
	}
	return err.Error()
}

// noServer reports whether a call failed because no server is running on the data directory.
func (a *app) noServer(err error) bool {
	dial, ok := errors.AsType[client.DialError](err)
	return ok && a.target.Server == "" && (errors.Is(dial, fs.ErrNotExist) || errors.Is(dial, syscall.ECONNREFUSED))
}

// advise adds what to do next to a server's error that has the given code.
func advise(err error, code connect.Code, advice string) error {
	if coded, ok := errors.AsType[*connect.Error](err); ok && coded.Meta().Get(coppicev1.AdvisedHeader) != "" {
		return err
	}
	if err != nil && connect.CodeOf(err) == code {
		return fmt.Errorf("%w; %s", err, advice)
	}
	return err
}
