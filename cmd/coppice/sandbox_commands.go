package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

// commandArg is a command's process id, or its id. The guest checks it.
var commandArg = arg{check: checkPath}

func (a *app) sandboxCommands() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:     "ps NAME",
		Short:   "List a sandbox's commands that are running, or can still be joined",
		Example: "  coppice sandbox ps box",
		RunE: func(cmd *cobra.Command, args []string) error {
			response, err := a.client.ListCommands(cmd.Context(), &coppicev1.ListCommandsRequest{Name: args[0]})
			if err != nil {
				return err
			}
			list := result.List(response.GetCommands(), result.CommandOf)
			return a.print(map[string]any{"commands": list}, func(p page) {
				p.row("PID", "USER", "STARTED", "STATE", "COMMAND")
				for _, c := range list {
					state := "running"
					if c.Status != nil {
						state = fmt.Sprint("exited ", *c.Status)
					}
					p.row(c.PID, c.User, c.Started.Local().Format(time.DateTime), state,
						oneLine(strings.Join(c.Command, " ")))
				}
			})
		},
	}, sandboxArg)
}

func (a *app) sandboxJoin() *cobra.Command {
	var interactive, onlyNew bool
	cmd := &cobra.Command{
		Use:   "join NAME PID",
		Short: "Follow a command that was started earlier, to its exit",
		Long: `Prints a command's output from its start, and then passes on its exit status. That works for a command
that was started with --background, or was cut off by a pause. A guest keeps the last 1 MiB of each
command's output. If this process is killed, the command goes on.`,
		Example: "  pid=$(coppice sandbox exec box --background -- make test)\n  coppice sandbox join box $pid",
		RunE: func(cmd *cobra.Command, args []string) error {
			request := &coppicev1.JoinCommandRequest{Name: args[0], Id: args[1]}
			if onlyNew {
				request.Offset = -1
			}
			return a.join(cmd.Context(), request, interactive)
		},
	}
	cmd.Flags().BoolVarP(&interactive, "interactive", "i", false, "pass stdin to the command, or to its terminal")
	cmd.Flags().BoolVar(&onlyNew, "new", false, "print only the output from now on")
	return a.takes(cmd, sandboxArg, commandArg)
}

func (a *app) join(ctx context.Context, request *coppicev1.JoinCommandRequest, passInput bool) error {
	exit, err := a.connectCommand(ctx, request.GetName(), passInput,
		func(streams client.CommandIO) (*coppicev1.Exit, error) {
			return a.client.FollowCommand(ctx, request, streams)
		})
	if err != nil {
		return err
	}
	return a.reportExit(exit, errors.New("the command timed out"))
}

func (a *app) sandboxSignal() *cobra.Command {
	var name string
	cmd := &cobra.Command{
		Use:     "kill NAME PID",
		Short:   "Send a signal to a command's process group",
		Example: "  coppice sandbox kill box 214 --signal INT",
		RunE: func(cmd *cobra.Command, args []string) error {
			number := int64(unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(name), "SIG")))
			if number == 0 {
				var err error
				if number, err = strconv.ParseInt(name, 10, 32); err != nil {
					return usagef("--signal takes a name such as TERM, or a number, not %q", name)
				}
			}
			_, err := a.client.SignalCommand(cmd.Context(),
				&coppicev1.SignalCommandRequest{Name: args[0], Id: args[1], Signal: int32(number)})
			if err != nil {
				return err
			}
			return a.print(map[string]any{"signal": number}, func(page) {})
		},
	}
	cmd.Flags().StringVarP(&name, "signal", "s", "TERM", "the signal's `name` or number")
	return a.takes(cmd, sandboxArg, commandArg)
}
