package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/coppicefs/coppice/internal/socket"
)

// app is what all commands share.
type app struct {
	dataDir string
	json    bool
	started bool // the command line was accepted
}

func (a *app) root() *cobra.Command {
	root := &cobra.Command{
		Use:   "coppice",
		Short: "Disks that checkpoint and branch in constant time",
		Long: `Coppice stores disks that checkpoint and branch in constant time, and serves them through
FUSE and NBD. Start a server with 'coppice serve'; the other commands talk to it.

A REF is DISK or DISK@CHECKPOINT. Names are 1 to 63 of a-z, 0-9 and '-'.`,
		Example: `  coppice serve --mount work:./work &
  coppice checkpoint work before-upgrade --good
  coppice branch work@before-upgrade attempt --count 8
  coppice rollback work`,
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			err := a.configure(cmd)
			a.started = err == nil
			return err
		},
	}
	flags := root.PersistentFlags()
	flags.StringVar(&a.dataDir, "data", defaultDataDir(), "the server's data `directory`")
	flags.BoolVar(&a.json, "json", false, "print the result as one JSON value")
	fromEnvironment(flags)
	cobra.CheckErr(root.MarkPersistentFlagDirname("data"))

	cobra.EnableCommandSorting = false
	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
		for _, cmd := range commands {
			cmd.GroupID = title
			root.AddCommand(cmd)
		}
	}
	group("Server", a.serve(), a.status(), a.flush(), a.gc(), a.check())
	group("Disks", a.create(), a.ls(), a.mount(), a.unmount(), a.resize(), a.export(), a.rm())
	group("History", a.checkpoint(), a.branch(), a.rollback(), a.log())
	return root
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return info.Main.Version
	}
	return "unknown"
}

func defaultDataDir() string {
	base := os.Getenv("XDG_DATA_HOME")
	if home, err := os.UserHomeDir(); err == nil {
		base = cmp.Or(base, filepath.Join(home, ".local", "share"))
	}
	if base == "" {
		return ""
	}
	return filepath.Join(base, "coppice")
}

const variableNote = "variable"

// fromEnvironment gives each flag an environment variable: --data has COPPICE_DATA.
func fromEnvironment(flags *pflag.FlagSet) {
	flags.VisitAll(func(f *pflag.Flag) {
		name := "COPPICE_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		f.Usage += " [$" + name + "]"
		f.Annotations = map[string][]string{variableNote: {name}}
	})
}

// configure fills the flags that were not given from the environment.
func (a *app) configure(cmd *cobra.Command) (err error) {
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		for _, name := range f.Annotations[variableNote] {
			if value := os.Getenv(name); value != "" && !f.Changed {
				if bad := f.Value.Set(value); bad != nil {
					err = fmt.Errorf("%s=%q: %w", name, value, bad)
				}
			}
		}
	})
	if err != nil {
		return err
	} else if a.dataDir == "" {
		return errors.New("there is no data directory; pass --data")
	}
	a.dataDir, err = absolute(a.dataDir)
	return err
}

// absolute also expands a leading ~, which a shell leaves alone in --data=~/x and in DISK:~/x.
func absolute(path string) (string, error) {
	if path == "~" || strings.HasPrefix(path, "~/") {
		home, err := os.UserHomeDir()
		return filepath.Join(home, path[1:]), err
	}
	return filepath.Abs(path)
}

func (a *app) client() socket.Client { return socket.NewClient(a.dataDir) }
