package main

import (
	"context"
	"fmt"
	"log/slog"
	"runtime/debug"
	"strconv"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/internal/host/mountd"
)

func (a *app) daemon() *cobra.Command {
	return commandGroup(&cobra.Command{
		Use:   "daemon",
		Short: "Manage the process that serves this machine's mounts and devices",
		Long: `One daemon serves all of a user's mounts and devices on a machine, so that they outlast their servers.
The first mount or attachment starts it, and it exits two seconds after the last has gone.`,
		Example: "  coppice daemon status\n  coppice daemon upgrade",
		// These commands call no server, so a service needs no data directory for them.
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			err := applyEnvironment(cmd)
			a.started = err == nil
			return err
		},
	}, a.daemonStatus(), a.daemonUpgrade(), a.daemonRun())
}

func (a *app) daemonStatus() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:     "status",
		Short:   "Show the daemon and what it serves",
		Long:    "Shows the daemon's process, program, mounts and devices. It exits 1 if no daemon is running.",
		Example: "  coppice daemon status --json",
		RunE:    func(cmd *cobra.Command, _ []string) error { return a.printDaemon(cmd.Context()) },
	})
}

func (a *app) daemonUpgrade() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "upgrade",
		Short: "Hand the daemon's mounts and devices to this program",
		Long: `Starts a new daemon from this program, and has the old one hand it every mount and device. Their users
wait for a moment, and keep their open files and locks. If that cannot be done, as while a call is
waiting for its server, the old daemon goes on and this command exits 1.`,
		Example: "  install coppice /usr/local/bin && coppice daemon upgrade",
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := mountd.Upgrade(cmd.Context()); err != nil {
				return err
			}
			return a.printDaemon(cmd.Context())
		},
	})
}

func (a *app) daemonRun() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "run",
		Short: "Run the daemon in the foreground, as a service does",
		Long: `Runs the daemon in the foreground, where it stays even with nothing to serve. On SIGTERM or Ctrl-C it
makes every write durable, detaches its devices, and leaves its mounts failing until they are mounted again or
unmounted.`,
		Example: "  coppice daemon run",
		RunE: func(cmd *cobra.Command, _ []string) error {
			d := a.newDaemon()
			return d.Run(untilSignal(cmd.Context()), func() {
				d.Log.Info("ready")
				notifySystemd(d.Log, systemd.SdNotifyReady)
			})
		},
	})
}

func (a *app) printDaemon(ctx context.Context) error {
	status, err := mountd.Describe(ctx)
	if err != nil {
		return err
	}
	return a.print(status, func(p page) {
		p.row("Process", strconv.Itoa(status.PID))
		p.row("Program", fmt.Sprintf("%s (%s)", status.Program, status.Version))
		if status.Log != "" {
			p.row("Log", status.Log)
		}
		for _, dir := range status.Mounts {
			p.row("Mount", dir)
		}
		for _, device := range status.Devices {
			p.row("Device", device)
		}
	})
}

// heapBallast keeps a daemon with a small heap from collecting it constantly. It is never touched, so it takes no
// memory.
var heapBallast []byte //nolint:unused // Only the collector looks at it.

// newDaemon also prepares this process to be the daemon.
func (a *app) newDaemon() *mountd.Daemon {
	debug.SetGCPercent(50) // Nearly all of its memory is buffers, which are quick to collect.
	heapBallast = make([]byte, 128<<20)
	kernel.MarkAsFlusher()
	log := a.logger(slog.LevelInfo)
	return &mountd.Daemon{
		Version: version(), Log: log,
		Explain: func(target client.Options, err error) error {
			return rewordedError{err, (&app{target: target}).explain(err)}
		},
		Succeeded: func(pid int) { notifySystemd(log, fmt.Sprint("MAINPID=", pid)) },
	}
}

// notifySystemd does nothing unless this process is a service. It leaves the environment as it is, for a successor.
func notifySystemd(log *slog.Logger, message string) {
	if _, err := systemd.SdNotify(false, message); err != nil {
		log.Warn("cannot notify systemd", "message", message, "error", err)
	}
}

// serveInherited is the main function of a daemon that a command or an earlier daemon has started. It returns the exit
// status.
func serveInherited(args []string) int {
	d := new(app).newDaemon()
	if err := d.ServeInherited(untilSignal(context.Background()), args); err != nil {
		d.Log.Error("cannot serve mounts and devices", "error", err)
		return exitFailure
	}
	return 0
}

// rewordedError is an error with new text, which still matches its cause in errors.Is.
type rewordedError struct {
	cause error
	text  string
}

func (r rewordedError) Error() string { return r.text }
func (r rewordedError) Unwrap() error { return r.cause }
