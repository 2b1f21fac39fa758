package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"time"

	"al.essio.dev/pkg/shellescape"
	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/supervise"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

// These exit statuses are those of timeout(1) and of a shell.
const (
	exitTimeout       = 124
	exitCannotExecute = 126
	exitNotFound      = 127
	exitSignalled     = 128
	lastSignal        = 64
)

type tryFlags struct {
	verify  string
	timeout duration
}

func (a *app) try() *cobra.Command {
	var flags tryFlags
	cmd := &cobra.Command{
		Use:   "try DISK -- CMD...",
		Short: "Run a command whose changes to a disk are all kept, or all undone",
		Long: `Checkpoints a disk, runs a command, and keeps its changes if it succeeds. If it fails, gets a signal
or times out, or if this process or the server dies, the command's processes are killed and the disk
is rolled back. The failed state is kept as a checkpoint, and 'coppice status DISK' says what happened.

The command has the terminal, and its exit status is passed on: 128 plus the number for a signal, and
124 for a timeout. It runs in the current directory, and reaches the disk through its one
writable mount. A rollback undoes every write to the disk meanwhile, and nothing outside it. So until the
try ends, other callers' writes through S3 and the API are refused, with an error that says to retry.
The command itself can still use coppice and its client libraries, which send the key in $COPPICE_TRY.`,
		Example: "  coppice try work -- pip install -r requirements.txt\n" +
			"  coppice try work --verify 'pytest -q' --timeout 10m -- ./upgrade.sh",
		Args:              refThenCommand(diskArg),
		ValidArgsFunction: a.completeThenCommand(diskArg),
		RunE: func(cmd *cobra.Command, args []string) error {
			if cmd.Flags().Changed("verify") && strings.TrimSpace(flags.verify) == "" {
				return usagef("--verify is empty")
			}
			return a.runTry(cmd.Context(), args[0], args[1:], flags)
		},
	}
	cmd.Flags().StringVar(&flags.verify, "verify", "",
		"a shell `command` to run afterwards; if it succeeds too, the result is checkpointed and marked good")
	cmd.Flags().Var(&flags.timeout, "timeout", "give up after this long, for the command and --verify together")
	return cmd
}

var errTimedOut = errors.New("timed out")

func (a *app) runTry(ctx context.Context, disk string, command []string, flags tryFlags) error {
	var processes *supervise.Supervisor
	var starting errgroup.Group
	starting.Go(func() (err error) {
		processes, err = supervise.Start()
		return err
	})
	starting.Go(func() error {
		a.warnOfOtherDisk(ctx, disk)
		return nil
	})
	attempt, err := a.client.Attempt(ctx, disk, shellescape.QuoteCommand(command))
	if err := starting.Wait(); err != nil {
		return err
	}
	defer processes.Close()
	if err != nil {
		return err
	}
	defer attempt.Close()
	alive := attempt.Context()
	if flags.timeout.Duration > 0 {
		var cancel context.CancelFunc
		alive, cancel = context.WithTimeoutCause(alive, flags.timeout.Duration,
			fmt.Errorf("%w after %v", errTimedOut, &flags.timeout))
		defer cancel()
	}

	v := a.runStep(alive, processes, attempt, command)
	if v.outcome == engine.TrySucceeded && flags.verify != "" {
		v = a.runStep(alive, processes, attempt, []string{"sh", "-c", flags.verify})
		if v.outcome == engine.TryFailed {
			v.outcome = engine.TryUnverified
		}
		v.detail = "--verify " + shellescape.Quote(flags.verify) + ": " + v.detail
	}
	// A reader that has gone must not change the exit status. No command is left to inherit this.
	signal.Ignore(unix.SIGPIPE)
	if v.outcome != engine.TrySucceeded {
		if err := processes.Kill(); err != nil {
			fmt.Fprintln(os.Stderr, "coppice:", err)
		}
	}
	request := &coppicev1.EndTryRequest{
		Outcome: string(v.outcome), Detail: strings.ToValidUTF8(v.detail, "?"), Good: flags.verify != "",
	}
	ended, err := attempt.End(ctx, request)
	if err != nil {
		return errors.Join(a.explainLostTry(disk, v, err), processes.Kill())
	}
	return a.printTry(disk, result.TryOf(ended), v.status)
}

// stepResult is what became of a command.
type stepResult struct {
	outcome engine.Outcome
	detail  string
	status  int
}

func (a *app) runStep(
	ctx context.Context, processes *supervise.Supervisor, attempt *client.Attempt, command []string,
) stepResult {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Env = append(os.Environ(), attempt.Variable())
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	if a.json {
		cmd.Stdout = os.Stderr
	}
	exit, err := processes.Run(ctx, cmd, func(cause error) bool { return errors.Is(cause, errTimedOut) })
	switch status := exit.Status.ExitStatus(); {
	case errors.Is(err, exec.ErrNotFound), errors.Is(err, fs.ErrNotExist):
		return stepResult{outcome: engine.TryFailed, detail: err.Error(), status: exitNotFound}
	case err != nil:
		return stepResult{outcome: engine.TryFailed, detail: err.Error(), status: exitCannotExecute}
	case errors.Is(exit.Stopped, errTimedOut):
		return stepResult{outcome: engine.TryTimedOut, detail: exit.Stopped.Error(), status: exitTimeout}
	case exit.Stopped != nil || errors.Is(context.Cause(ctx), client.ErrTryLost):
		return stepResult{
			outcome: engine.TryCrashed, detail: "it lost its connection to the server", status: exitFailure,
		}
	case exit.Signal != 0:
		return stepResult{
			outcome: engine.TrySignalled,
			detail:  "stopped by " + unix.SignalName(exit.Signal),
			status:  exitSignalled + int(exit.Signal),
		}
	case exit.Status.Signaled():
		return stepResult{
			outcome: engine.TrySignalled,
			detail:  "killed by " + unix.SignalName(exit.Status.Signal()),
			status:  exitSignalled + int(exit.Status.Signal()),
		}
	case exitSignalled < status && status <= exitSignalled+lastSignal:
		// This is how a shell reports that its child was killed.
		return stepResult{outcome: engine.TrySignalled, detail: fmt.Sprint("exit status ", status), status: status}
	case status != 0:
		return stepResult{outcome: engine.TryFailed, detail: fmt.Sprint("exit status ", status), status: status}
	}
	return stepResult{outcome: engine.TrySucceeded, detail: "exit status 0", status: 0}
}

// explainLostTry returns the error for a try whose end the server has not confirmed.
func (a *app) explainLostTry(disk string, v stepResult, err error) error {
	if errors.Is(err, client.ErrTryLost) {
		return err
	}
	consequence := "the server will roll it back as soon as it can"
	if _, unsent := errors.AsType[client.DialError](err); v.outcome == engine.TrySucceeded && !unsent {
		consequence = "it will be rolled back, unless the server had already recorded its success"
	}
	return exitError{
		fmt.Errorf("the try on %s could not be ended (%s); %s, and 'coppice status %s' will say",
			disk, a.explain(err), consequence, disk), max(v.status, exitFailure),
	}
}

func (a *app) printTry(disk string, t *result.Try, status int) error {
	if a.json {
		if err := a.print(t, nil); err != nil {
			return err
		}
	}
	if t.RolledBack {
		return exitError{
			fmt.Errorf("%s, so %s was rolled back to %s; what it left is in %s", t.Detail, disk, t.Before, t.After),
			max(status, exitFailure),
		}
	}
	if t.After != "" && !a.json {
		fmt.Fprintf(os.Stderr, "coppice: verified, and marked good as %s\n", t.After)
	}
	return nil
}

// printTryRow prints a try as part of a disk's status.
func printTryRow(p page, title string, t *result.Try) {
	if t == nil {
		return
	}
	if t.Outcome == "" {
		p.row(title, t.Command+", since "+t.BeganAt.Local().Format(time.DateTime))
		return
	}
	text := fmt.Sprintf("%s: %s (%s), %s",
		t.Command, t.Outcome, orDash(t.Detail), t.EndedAt.Local().Format(time.DateTime))
	p.row(title, text)
	if t.RolledBack {
		p.row("", "rolled back to "+cmp.Or(t.Before,
			"a checkpoint that has since been removed")+"; what it left is "+cmp.Or(t.After, "gone"))
	}
}
