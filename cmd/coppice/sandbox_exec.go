package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

func (a *app) sandboxExec() *cobra.Command {
	request := &coppicev1.ExecRequest{}
	var timeout duration
	var interactive bool
	cmd := &cobra.Command{
		Use:   "exec NAME -- CMD...",
		Short: "Run a command in a sandbox",
		Long: `Runs a command as root, and passes on its input, its output and its exit status, which is 124 for a
timeout. When it returns, what the command wrote to the root disk is durable. Its background processes
keep running. If this process is killed, so is the command.`,
		Example: "  coppice sandbox exec box -- sh -c 'cd /src && make test'\n" +
			"  tar -c src | coppice sandbox exec box -- tar -x -C /",
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) < 2 || cmd.ArgsLenAtDash() != 1 {
				return errors.New("the command is 'coppice sandbox exec NAME -- CMD...', " +
					"with '--' between the sandbox and what to run")
			}
			if !utf8.ValidString(strings.Join(slices.Concat(args, request.GetEnv()), " ") + request.GetDir()) {
				return errors.New("a command and its variables must be UTF-8; send other bytes as its input")
			}
			return sandboxArg.check(args[0])
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Name, request.Command, request.Timeout = args[0], args[1:], durationpb.New(timeout.Duration)
			var stdin io.Reader
			if interactive || !term.IsTerminal(int(os.Stdin.Fd())) {
				stdin = os.Stdin
			}
			stdout := os.Stdout
			if a.json {
				stdout = os.Stderr
			}
			exit, err := a.client.RunInSandbox(cmd.Context(), request, stdin, stdout, os.Stderr)
			if err != nil {
				return err
			}
			err = a.print(map[string]any{"status": exit.GetStatus(), "timed_out": exit.GetTimedOut()}, func(page) {})
			if err != nil {
				return err
			}
			if exit.GetTimedOut() {
				return exitError{fmt.Errorf("timed out after %v", &timeout), exitTimeout}
			}
			if exit.GetStatus() != 0 {
				return exitError{errAlreadyReported, int(exit.GetStatus())}
			}
			return nil
		},
	}
	cmd.Flags().StringArrayVarP(&request.Env, "env", "e", nil, "set a variable, as `NAME=VALUE`; may be repeated")
	cmd.Flags().StringVar(&request.Dir, "dir", "", "run in this `directory` of the guest (default /)")
	cmd.Flags().Var(&timeout, "timeout", "kill its process group after this long")
	cmd.Flags().BoolVarP(&interactive, "interactive", "i", false, "pass stdin to the command even if it is a terminal")
	return cmd
}
