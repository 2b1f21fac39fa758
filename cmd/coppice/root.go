package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/coppicefs/coppice/client"
)

// app is what all commands share.
type app struct {
	target  client.Options
	caFile  string
	json    bool
	client  *client.Client
	started bool // set once the command line has been accepted
}

func (a *app) root() *cobra.Command {
	root := &cobra.Command{
		Use:   "coppice",
		Short: "Disks that checkpoint and branch in constant time",
		Long: `Coppice stores disks that checkpoint and branch in constant time, and serves them through
FUSE, NBD and S3. Start a server with 'coppice serve'; the other commands talk to it.

A REF is DISK or DISK@CHECKPOINT. Names are 1 to 63 of a-z, 0-9 and '-'. Sizes are like
512MiB or 20G, and durations like 90s, 12h, '30 days', 1mo or 1y.`,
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
	flags.StringVar(&a.target.DataDir, "data", defaultDataDir(), "the server's data `directory`")
	flags.StringVar(&a.target.Server, "server", "", "call the server at this `URL`, and not the one on this machine")
	flags.StringVar(&a.target.Token, "token", "",
		"authenticate with this `token`; use the variable so that other users cannot see it")
	flags.StringVar(&a.target.Tenant, "tenant", "", "as an administrator, work in the tenant of this `name`")
	flags.StringVar(&a.caFile, "ca", "", "trust the PEM certificates in this `file`, and not the system's")
	flags.BoolVar(&a.target.Insecure, "insecure", false, "allow tokens and data to cross the network without TLS")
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
	group("Server", a.serve(), a.status(), a.flush(), a.gc(), a.check(), a.doctor(), a.bench(), a.cluster(),
		a.fleet())
	group("Disks", a.create(), a.ls(), a.du(), a.mount(), a.unmount(), a.refresh(), a.resize(), a.set(), a.export(),
		a.push(), a.rm(), a.restore())
	group("Devices", a.attach(), a.detach(), a.attachments(), a.daemon())
	group("History", a.checkpoint(), a.branch(), a.rollback(), a.log(), a.diff(), a.merge(), a.watch(),
		a.run(), a.try(), a.mcp())
	group("Sandboxes", a.sandbox(), a.template())
	group("Access", a.tenant(), a.token(), a.image())
	return root
}

// commandGroup makes cmd a command that only holds subcommands.
func commandGroup(cmd *cobra.Command, members ...*cobra.Command) *cobra.Command {
	cmd.AddCommand(members...)
	cmd.Args = cobra.NoArgs
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	return cmd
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

const envAnnotation = "variable"

// fromEnvironment gives each flag an environment variable: --data has COPPICE_DATA.
func fromEnvironment(flags *pflag.FlagSet) {
	flags.VisitAll(func(f *pflag.Flag) {
		name := "COPPICE_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		f.Usage += " [$" + name + "]"
		f.Annotations = map[string][]string{envAnnotation: {name}}
	})
}

// applyEnvironment fills the flags that were not given from the environment.
func applyEnvironment(cmd *cobra.Command) (err error) {
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		for _, name := range f.Annotations[envAnnotation] {
			if value := os.Getenv(name); value != "" && !f.Changed {
				if setErr := f.Value.Set(value); setErr != nil {
					err = fmt.Errorf("%s=%q: %w", name, value, setErr)
				}
			}
		}
	})
	return err
}

// configure checks the global flags, and makes the client.
func (a *app) configure(cmd *cobra.Command) (err error) {
	if err := applyEnvironment(cmd); err != nil {
		return err
	}
	if a.target.DataDir == "" && a.target.Server == "" {
		return errors.New("there is no data directory; pass --data")
	}
	// An unset variable in a script must not mean no key, no token, or another tenant or server.
	for _, name := range []string{
		"server", "token", "tenant", "ca", "bucket", "key-file", "old-key-file", "tls-cert", "tls-key",
		"metrics-token-file", "jailer", "cluster",
	} {
		if f := cmd.Flags().Lookup(name); f != nil && f.Changed && strings.TrimSpace(f.Value.String()) == "" {
			return fmt.Errorf("--%s is empty", name)
		}
	}
	a.target.DataDir, err = absolute(a.target.DataDir)
	if err == nil && a.caFile != "" {
		a.target.CA, err = readFile(a.caFile)
	}
	if err == nil {
		a.client, err = client.New(a.target)
	}
	return err
}

// readFile returns a text file's content, without any byte order mark.
func readFile(path string) ([]byte, error) {
	f, err := openFile(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	text, err := io.ReadAll(f)
	return bytes.TrimPrefix(text, []byte("\uFEFF")), err
}

func openFile(path string) (*os.File, error) {
	path, err := absolute(path)
	if err != nil {
		return nil, err
	}
	return os.Open(path)
}

// absolute returns an absolute path. It expands a leading ~, which a shell leaves alone in --data=~/x and in DISK:~/x.
func absolute(path string) (string, error) {
	if path == "~" || strings.HasPrefix(path, "~/") {
		home, err := os.UserHomeDir()
		return filepath.Join(home, path[1:]), err
	}
	return filepath.Abs(path)
}
