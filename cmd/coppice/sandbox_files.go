package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// parseGuestPath reads NAME:PATH. It returns nil for a local path.
func parseGuestPath(text, user string) *coppicev1.GuestPath {
	name, path, found := strings.Cut(text, ":")
	if !found || sandboxArg.check(name) != nil {
		return nil
	}
	return &coppicev1.GuestPath{Sandbox: name, Path: []byte(path), User: user}
}

func (a *app) sandboxCopy() *cobra.Command {
	var user string
	cmd := &cobra.Command{
		Use:   "cp FROM TO",
		Short: "Copy a file or a directory into a sandbox, or out of one",
		Long: `Copies a file or a whole directory, with its modes, times and symbolic links. One side is NAME:PATH, in
a sandbox, where a relative path starts at the user's home. The other is a local path, or - for a file's
content on stdin or stdout.

As with cp, if TO is a directory the copy goes inside it, and DIR/. means the contents of DIR.`,
		Example: `  coppice sandbox cp ./src box:/home/user --user user
  coppice sandbox cp box:/home/user/report.html .`,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			from, to := parseGuestPath(args[0], user), parseGuestPath(args[1], user)
			switch {
			case (from == nil) == (to == nil):
				return usagef("exactly one of FROM and TO must be NAME:PATH; write a local path with a colon as ./PATH")
			case args[1] == "-":
				return a.client.GetGuestFile(cmd.Context(), &coppicev1.ReadGuestFileRequest{At: from}, os.Stdout)
			case args[0] == "-":
				_, err = a.client.PutGuestFile(cmd.Context(), &coppicev1.WriteGuestFileRequest{At: to}, os.Stdin)
			case to != nil:
				err = a.copyIn(cmd.Context(), args[0], to)
			default:
				err = a.copyOut(cmd.Context(), from, args[1])
			}
			if err != nil {
				return err
			}
			return a.print(map[string]any{"from": args[0], "to": args[1]}, func(page) {})
		},
	}
	cmd.Flags().StringVarP(&user, "user", "u", "",
		"the `user` who owns what is copied in (default the sandbox's, or root)")
	return a.takes(cmd, pathArg, pathArg)
}

// nameInside returns the name that a copy has when it goes into a directory. That is "." to copy only the contents.
func nameInside(source string) string {
	if name := path.Base(source); name != ".." && name != "/" && name != "~" {
		return name
	}
	return "."
}

func (a *app) copyIn(ctx context.Context, local string, to *coppicev1.GuestPath) error {
	if _, err := os.Stat(local); err != nil {
		return err
	}
	found, err := a.client.StatGuestFile(ctx, &coppicev1.StatGuestFileRequest{At: to})
	if err := ignoreNotFound(err); err != nil {
		return err
	}
	if target := string(to.GetPath()); found.GetFile().GetKind() == "directory" || strings.HasSuffix(target, "/") {
		to.Path = []byte(path.Join(target, nameInside(local)))
	}
	return a.client.CopyToGuest(ctx, local, to)
}

func (a *app) copyOut(ctx context.Context, from *coppicev1.GuestPath, local string) error {
	if info, err := os.Stat(local); err == nil && info.IsDir() || strings.HasSuffix(local, "/") {
		local = filepath.Join(local, nameInside(string(from.GetPath())))
	}
	return a.client.CopyFromGuest(ctx, from, local)
}

func (a *app) sandboxWatch() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "watch NAME DIR",
		Short: "Print each change beneath a directory of a sandbox",
		Long: `Prints each change beneath a directory of a sandbox, until it is interrupted. With --json it prints one
object for each. It fails if it has missed a change, or if the sandbox is paused.`,
		Example: "  coppice sandbox watch box /home/user/src",
		RunE: func(cmd *cobra.Command, args []string) error {
			changes, err := a.client.WatchGuestFiles(cmd.Context(), &coppicev1.WatchGuestFilesRequest{
				At: &coppicev1.GuestPath{Sandbox: args[0], Path: []byte(args[1])}, Recursive: true,
			})
			if err != nil {
				return err
			}
			defer func() { _ = changes.Close() }()
			if changes.Receive() {
				fmt.Fprintln(os.Stderr, "Watching", quotePath(args[1]))
			}
			for err == nil && changes.Receive() {
				kind, path := changes.Msg().GetKind(), string(changes.Msg().GetPath())
				if a.json {
					err = json.NewEncoder(os.Stdout).Encode(map[string]string{"kind": kind, "path": path})
				} else {
					_, err = fmt.Println(printable(kind), quotePath(path))
				}
			}
			if cmd.Context().Err() != nil {
				return nil
			}
			return cmp.Or(err, changes.Err())
		},
	}, sandboxArg, pathArg)
}
