package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/bucketspec"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

// arg is a kind of positional argument.
type arg struct {
	check    func(string) error
	complete func(*app, *cobra.Command, string) ([]string, cobra.ShellCompDirective)
}

var (
	newNameArg  = arg{check: engine.CheckName}
	diskArg     = arg{check: checkDisk, complete: completeDisk}
	refArg      = arg{check: func(s string) error { _, err := engine.ParseRef(s); return err }, complete: completeRef}
	refOrURLArg = arg{check: checkRefOrURL, complete: completeRef}
	sizeArg     = arg{check: new(size).Set}
	pathArg     = arg{check: checkPath, complete: completePath}
)

// takes declares a command's positional arguments, which cmd.Use names: "[NAME]" is optional, and "REF..." repeats.
func (a *app) takes(cmd *cobra.Command, kinds ...arg) *cobra.Command {
	names := strings.Fields(cmd.Use)[1:]
	whole := func() string { return cmd.Parent().CommandPath() + " " + cmd.Use }
	kindAt := func(i int) (arg, bool) {
		if last := len(kinds) - 1; last >= 0 && (i <= last || strings.Contains(names[last], "...")) {
			return kinds[min(i, last)], true
		}
		return arg{}, false
	}
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) < len(names) && !strings.HasPrefix(names[len(args)], "[") {
			return fmt.Errorf("%s is missing: the command is '%s'",
				strings.TrimSuffix(names[len(args)], "..."), whole())
		}
		for i, value := range args {
			if kind, ok := kindAt(i); !ok {
				return fmt.Errorf("unexpected argument %q: the command is '%s'", value, whole())
			} else if err := kind.check(value); err != nil {
				return err
			}
		}
		return nil
	}
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if kind, _ := kindAt(len(args)); kind.complete != nil && a.configure(cmd) == nil {
			return kind.complete(a, cmd, typed)
		}
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return cmd
}

// refThenCommand checks the arguments of a command that takes one of its own, then "--", and then a program to run.
func refThenCommand(kind arg) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < 2 || cmd.ArgsLenAtDash() != 1 {
			return fmt.Errorf("the command is 'coppice %s', with '--' between the disk and what to run", cmd.Use)
		}
		return kind.check(args[0])
	}
}

func (a *app) completeThenCommand(kind arg) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(args) == 0 && a.configure(cmd) == nil {
			return kind.complete(a, cmd, typed)
		}
		return nil, cobra.ShellCompDirectiveDefault
	}
}

func checkDisk(name string) error {
	if ref, err := engine.ParseRef(name); err != nil || ref.Checkpoint == "" {
		return err
	}
	return fmt.Errorf("%q is a checkpoint, and this command takes a disk", name)
}

func checkRefOrURL(text string) error {
	if isURL(text) {
		return bucketspec.Check(text)
	}
	return refArg.check(text)
}

func checkPath(path string) error {
	if path == "" {
		return errors.New("the path is empty")
	}
	return nil
}

func completePath(*app, *cobra.Command, string) ([]string, cobra.ShellCompDirective) {
	return nil, cobra.ShellCompDirectiveDefault
}

// completeDisk completes a disk's name. It offers nothing if no server answers.
func completeDisk(a *app, cmd *cobra.Command, _ string) (names []string, _ cobra.ShellCompDirective) {
	list, _ := a.client.ListDisks(cmd.Context(), &coppicev1.ListDisksRequest{})
	for _, disk := range list.GetDisks() {
		names = append(names, disk.GetName())
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func completeRef(a *app, cmd *cobra.Command, typed string) (names []string, _ cobra.ShellCompDirective) {
	disk, _, ok := strings.Cut(typed, "@")
	if !ok {
		return completeDisk(a, cmd, typed)
	}
	list, _ := a.client.ListCheckpoints(cmd.Context(), &coppicev1.ListCheckpointsRequest{Disk: disk})
	for _, c := range list.GetCheckpoints() {
		names = append(names, result.CheckpointOf(c).Ref)
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
