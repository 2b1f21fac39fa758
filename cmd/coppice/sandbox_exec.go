package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) sandboxExec() *cobra.Command {
	request := &coppicev1.ExecRequest{}
	cmd := a.runsInSandbox(request, &cobra.Command{
		Use:   "exec NAME -- CMD...",
		Short: "Run a command in a sandbox",
		Long: `Runs a command, and passes on its input, its output and its exit status, which is 124 for a timeout.
When it returns, what the command wrote is durable. Its background processes keep running. If this
process is killed, so is the command. A sandbox that is paused is resumed first.

With --background it prints the command's process id and returns at once. 'coppice sandbox join' then
gives its output and its exit status, even after a pause.`,
		Example: "  coppice sandbox exec box -- sh -c 'cd /src && make test'\n" +
			"  coppice sandbox exec box -t -u user -- bash -l\n" +
			"  coppice sandbox exec box --background -- python3 -m http.server 8000\n" +
			"  tar -c src | coppice sandbox exec box -- tar -x -C /",
	})
	cmd.Flags().BoolVarP(&request.Background, "background", "d", false, "print its process id, and leave it running")
	return cmd
}

func (a *app) sandboxTry() *cobra.Command {
	return a.runsInSandbox(&coppicev1.ExecRequest{Try: true}, &cobra.Command{
		Use:   "try NAME -- CMD...",
		Short: "Run a command whose effects on a sandbox are all kept, or all undone",
		Long: `Checkpoints a sandbox's disks and memory, and runs a command as exec does. Unless the command exits with
0, the whole sandbox is rolled back, with whatever else ran in it meanwhile. So it is if this process or
the server dies, or the sandbox is paused. The files that the command left are kept as a checkpoint.`,
		Example: "  coppice sandbox try box --timeout 10m -- ./upgrade.sh",
	})
}

// runsInSandbox completes a command that sends a request to Exec.
func (a *app) runsInSandbox(request *coppicev1.ExecRequest, cmd *cobra.Command) *cobra.Command {
	var timeout duration
	var interactive, onTerminal bool
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if len(args) < 2 || cmd.ArgsLenAtDash() != 1 {
			return fmt.Errorf("the command is 'coppice sandbox %s', with '--' between the sandbox and what to run",
				cmd.Use)
		}
		if !utf8.ValidString(strings.Join(slices.Concat(args, request.GetEnv()), " ") + request.GetDir()) {
			return errors.New("a command and its variables must be UTF-8; send other bytes as its input")
		}
		return sandboxArg.check(args[0])
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		request.Name, request.Command, request.Timeout = args[0], args[1:], durationpb.New(timeout.Duration)
		if onTerminal {
			request.Terminal = terminalSize()
			request.Env = slices.Insert(request.GetEnv(), 0, "TERM="+cmp.Or(os.Getenv("TERM"), "xterm"))
		}
		if request.GetBackground() {
			request.Input = interactive
			return a.startInBackground(cmd.Context(), request)
		}
		passInput := interactive || onTerminal || !term.IsTerminal(int(os.Stdin.Fd()))
		exit, err := a.connectCommand(cmd.Context(), args[0], passInput,
			func(streams client.CommandIO) (*coppicev1.Exit, error) {
				return a.client.RunCommand(cmd.Context(), request, streams)
			})
		if err != nil {
			return err
		}
		return a.reportExit(exit, fmt.Errorf("timed out after %v", &timeout))
	}
	cmd.Flags().StringArrayVarP(&request.Env, "env", "e", nil, "set a variable, as `NAME=VALUE`; may be repeated")
	cmd.Flags().StringVar(&request.Dir, "dir", "", "run in this `directory` of the guest (default the sandbox's, or /)")
	cmd.Flags().StringVarP(&request.User, "user", "u", "", "run as this `user` (default the sandbox's, or root)")
	cmd.Flags().Var(&timeout, "timeout", "kill its process group after this long")
	cmd.Flags().BoolVarP(&interactive, "interactive", "i", false, "pass stdin to the command even if it is a terminal")
	cmd.Flags().BoolVarP(&onTerminal, "tty", "t", false, "run it on a terminal, which follows the size of this one")
	return cmd
}

func (a *app) startInBackground(ctx context.Context, request *coppicev1.ExecRequest) error {
	started, err := a.client.StartCommand(ctx, request)
	if err != nil {
		return err
	}
	if started.GetPid() == 0 { // It could not be started, and its output says why.
		return a.join(ctx, &coppicev1.JoinCommandRequest{Name: request.GetName(), Id: started.GetId()}, false)
	}
	return a.print(result.CommandOf(started), func(p page) { p.row(started.GetPid()) })
}

// connectCommand gives follow the streams of this process. If the command has a terminal and so does this process, it
// links the two until follow returns.
func (a *app) connectCommand(
	ctx context.Context, sandbox string, passInput bool, follow func(client.CommandIO) (*coppicev1.Exit, error),
) (*coppicev1.Exit, error) {
	streams := client.CommandIO{Stdout: os.Stdout, Stderr: os.Stderr}
	if a.json {
		streams.Stdout = os.Stderr
	}
	if passInput {
		streams.Stdin = os.Stdin
	}
	unlink := func() {}
	defer func() { unlink() }()
	streams.Started = func(c *coppicev1.Command) {
		if passInput && c.GetTerminal() && term.IsTerminal(int(os.Stdin.Fd())) {
			unlink = a.linkTerminal(ctx, sandbox, c.GetId())
		}
	}
	return follow(streams)
}

// terminalSize returns the size of this process's terminal, or the usual size if it has none.
func terminalSize() *coppicev1.TerminalSize {
	columns, rows, _ := term.GetSize(int(os.Stdin.Fd()))
	return &coppicev1.TerminalSize{Rows: uint32(cmp.Or(rows, 24)), Columns: uint32(cmp.Or(columns, 80))}
}

// linkTerminal passes every key of this process's terminal on to a command's, and each change of its size.
func (a *app) linkTerminal(ctx context.Context, sandbox, id string) (unlink func()) {
	state, err := term.MakeRaw(int(os.Stdin.Fd()))
	if err != nil {
		return func() {}
	}
	resized := make(chan os.Signal, 1)
	resized <- syscall.SIGWINCH // A command that is joined may have had another size.
	signal.Notify(resized, syscall.SIGWINCH)
	go func() {
		for range resized {
			// If this fails, the command has ended.
			_, _ = a.client.ResizeTerminal(ctx,
				&coppicev1.ResizeTerminalRequest{Name: sandbox, Id: id, Size: terminalSize()})
		}
	}()
	return func() {
		signal.Stop(resized)
		close(resized)
		_ = term.Restore(int(os.Stdin.Fd()), state) // It fails only if the terminal has gone.
	}
}

// reportExit makes a command's exit this process's own.
func (a *app) reportExit(exit *coppicev1.Exit, timedOut error) error {
	outcome := map[string]any{"status": exit.GetStatus(), "timed_out": exit.GetTimedOut()}
	if len(exit.GetSaved()) > 0 {
		outcome["saved"] = exit.GetSaved()
		fmt.Fprintf(os.Stderr, "coppice: the sandbox was rolled back; the files that the command left are in %s\n",
			strings.Join(exit.GetSaved(), " and "))
	}
	err := a.print(outcome, func(page) {})
	switch {
	case err != nil:
		return err
	case exit.GetTimedOut():
		return exitError{timedOut, exitTimeout}
	case exit.GetStatus() != 0:
		return exitError{errAlreadyReported, int(exit.GetStatus())}
	}
	return nil
}
