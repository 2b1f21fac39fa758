package main

import (
	"context"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

var sandboxArg = arg{check: engine.CheckName, complete: completeSandbox}

func completeSandbox(a *app, cmd *cobra.Command, _ string) (names []string, _ cobra.ShellCompDirective) {
	list, _ := a.client.ListSandboxes(cmd.Context(), &coppicev1.ListSandboxesRequest{})
	for _, s := range list.GetSandboxes() {
		names = append(names, s.GetName())
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func (a *app) sandbox() *cobra.Command {
	return commandGroup(&cobra.Command{
		Use:   "sandbox",
		Short: "Run microVMs that pause, resume and fork with their memory",
		Long: `A sandbox is a microVM on the server's machine, whose root disk is a branch of the same name. It can
reach nothing until 'coppice sandbox egress' allows it. The server must run as root.`,
		Example: `  coppice sandbox create box --from base --runtime qemu \
    --kernel bin/guest/vmlinuz --initrd bin/guest/initrd
  coppice sandbox exec box -- uname -a
  coppice sandbox fork box attempt --count 4`,
	},
		a.sandboxCreate(), a.sandboxExec(), a.sandboxCommands(), a.sandboxJoin(), a.sandboxSignal(),
		a.sandboxCopy(), a.sandboxWatch(), a.sandboxForward(), a.sandboxList(),
		a.sandboxCall("status", "Say what state a sandbox is in, and what survived its last interruption",
			func(ctx context.Context, name string) (hasSandbox, error) {
				return a.client.GetSandbox(ctx, &coppicev1.GetSandboxRequest{Name: name})
			}),
		a.sandboxCall("pause", "Store a sandbox's memory, and end its VM",
			func(ctx context.Context, name string) (hasSandbox, error) {
				return a.client.PauseSandbox(ctx, &coppicev1.PauseSandboxRequest{Name: name})
			}),
		a.sandboxCall("resume",
			"Resume a paused sandbox, with its processes", func(ctx context.Context, name string) (hasSandbox, error) {
				return a.client.ResumeSandbox(ctx, &coppicev1.ResumeSandboxRequest{Name: name})
			}),
		a.sandboxFork(), a.sandboxCheckpoint(), a.sandboxRollback(), a.sandboxTry(),
		a.sandboxCall("stop", "End a sandbox's processes, even paused ones, and keep its files",
			func(ctx context.Context, name string) (hasSandbox, error) {
				return a.client.StopSandbox(ctx, &coppicev1.StopSandboxRequest{Name: name})
			}),
		a.sandboxCall("start", "Boot a sandbox that has stopped or died, or resume a paused one",
			func(ctx context.Context, name string) (hasSandbox, error) {
				return a.client.StartSandbox(ctx, &coppicev1.StartSandboxRequest{Name: name})
			}),
		a.sandboxSet(), a.sandboxEgress(), a.sandboxLimits(), a.sandboxRemove())
}

type hasSandbox interface{ GetSandbox() *coppicev1.Sandbox }

func (a *app) sandboxCall(name, short string, call func(context.Context, string) (hasSandbox, error)) *cobra.Command {
	return a.takes(&cobra.Command{
		Use: name + " NAME", Short: short, Example: "  coppice sandbox " + name + " box",
		RunE: func(cmd *cobra.Command, args []string) error {
			response, err := call(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			return a.printSandbox(response.GetSandbox())
		},
	}, sandboxArg)
}

func (a *app) printSandbox(message *coppicev1.Sandbox) error {
	s := result.SandboxOf(message)
	return a.print(s, func(p page) {
		r, files := s.Report, s.Report.Files
		if r.LaterWritesMayBeLost {
			files += ", but the last writes may be lost"
		}
		p.row("Sandbox:", s.Name)
		p.row("State:", s.State)
		if s.Node != "" {
			p.row("Node:", s.Node)
		}
		if s.Deadline != nil {
			p.row("Session ends:", s.Deadline.Local().Format(time.DateTime)+", with a "+s.AtLimit)
		}
		if len(s.Checkpoints) > 0 {
			p.row("Checkpoints:", strings.Join(s.Checkpoints, ", "))
		}
		for _, w := range s.Workspaces {
			text := w.Ref + " at " + w.Path
			if w.ReadOnly {
				text += ", read-only"
			}
			p.row("Workspace:", text)
		}
		p.row("Last event:", r.Event+": "+r.Detail)
		if r.AsOf != nil {
			p.row("As of:", r.AsOf.Local().Format(time.DateTime))
		}
		p.row("Files:", files)
		p.row("Processes:", r.Processes)
		p.row("Connections:", r.Connections)
	})
}

func (a *app) printSandboxes(messages []*coppicev1.Sandbox) error {
	list := result.List(messages, result.SandboxOf)
	return a.print(map[string]any{"sandboxes": list}, func(p page) {
		p.row("NAME", "STATE", "RUNTIME", "CPUS", "MEMORY", "LAST EVENT", "FILES", "PROCESSES")
		for _, s := range list {
			p.row(s.Name, s.State, s.Runtime, s.CPUs, bytesText(s.Memory), s.Report.Event, s.Report.Files,
				s.Report.Processes)
		}
	})
}

func (a *app) sandboxFork() *cobra.Command {
	request := &coppicev1.ForkSandboxRequest{}
	cmd := &cobra.Command{
		Use:   "fork NAME NEW",
		Short: "Start copies of a sandbox, with its processes",
		Long: `Stops a sandbox for as long as it takes to store its memory, and starts copies from that. Each copy has
the original's files, processes, rules and secrets, but its own name, machine id and entropy. If the
original is paused, it stays paused.

Each copy gets its own branch of every writable workspace, which 'coppice sandbox status' names.`,
		Example: "  coppice sandbox fork box attempt --count 8",
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Source, request.Name = args[0], args[1]
			if cmd.Flags().Changed("count") && request.GetCount() < 1 {
				return usagef("--count must be at least 1")
			}
			response, err := a.client.ForkSandbox(cmd.Context(), request)
			if err != nil {
				return err
			}
			return a.printSandboxes(response.GetSandboxes())
		},
	}
	cmd.Flags().Int32Var(&request.Count, "count", 0, "make NEW-1 to NEW-`N`, all or none")
	return a.takes(cmd, sandboxArg, newNameArg)
}

func (a *app) sandboxSet() *cobra.Command {
	var limit duration
	cmd := &cobra.Command{
		Use:     "set NAME",
		Short:   "Change a sandbox's session limit",
		Long:    "Changes a sandbox's session limit. If it is running, the new limit counts from now.",
		Example: "  coppice sandbox set box --session-limit 1h",
		RunE: func(cmd *cobra.Command, args []string) error {
			if !limit.given {
				return usagef("--session-limit is missing")
			}
			response, err := a.client.SetSessionLimit(cmd.Context(),
				&coppicev1.SetSessionLimitRequest{Name: args[0], Limit: durationpb.New(limit.Duration)})
			if err != nil {
				return err
			}
			return a.printSandbox(response.GetSandbox())
		},
	}
	cmd.Flags().Var(&limit, "session-limit", "how long each session lasts, or 0s for ever")
	return a.takes(cmd, sandboxArg)
}

func (a *app) sandboxList() *cobra.Command {
	return a.takes(&cobra.Command{
		Use: "ls", Aliases: []string{"list"}, Short: "List sandboxes", Example: "  coppice sandbox ls --json",
		RunE: func(cmd *cobra.Command, _ []string) error {
			response, err := a.client.ListSandboxes(cmd.Context(), &coppicev1.ListSandboxesRequest{})
			if err != nil {
				return err
			}
			return a.printSandboxes(response.GetSandboxes())
		},
	})
}

func (a *app) sandboxRemove() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "rm NAME[@CHECKPOINT]...",
		Short: "Delete sandboxes, even running ones, with their disks and secrets, or their checkpoints",
		Long: `Deletes sandboxes, even running ones, with their root disks, their memory and their secrets. The disks
of their workspaces stay, and so do a fork's branches of those, which can still be merged.`,
		Example: "  coppice sandbox rm attempt-1 attempt-2",
		RunE: func(cmd *cobra.Command, args []string) error {
			for _, name := range args {
				if err := a.removeSandboxOrCheckpoint(cmd.Context(), name); err != nil {
					return err
				}
				if !a.json {
					// A failure to print must not stop the other removals.
					_ = a.print(nil, func(p page) { p.linef("Removed %s.", name) })
				}
			}
			return a.print(map[string]any{"removed": args}, func(page) {})
		},
	}, sandboxRefArg)
}
