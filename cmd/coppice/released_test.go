package main

import (
	"flag"
	"os"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"
)

var release = flag.Bool("release", false, "add today's commands and flags to the released ones")

func spellings(cmd *cobra.Command) (all []string) {
	all = append(all, cmd.CommandPath())
	for _, alias := range cmd.Aliases {
		all = append(all, cmd.Parent().CommandPath()+" "+alias)
	}
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		all = append(all, cmd.CommandPath()+" --"+f.Name)
		if f.Shorthand != "" {
			all = append(all, cmd.CommandPath()+" -"+f.Shorthand)
		}
	})
	for _, below := range cmd.Commands() {
		all = append(all, spellings(below)...)
	}
	return all
}

func TestEveryReleasedCommandAndFlagIsStillThere(t *testing.T) {
	const file = "testdata/released.list"
	now := spellings(new(app).root())
	released, err := os.ReadFile(file)
	require.NoError(t, err)
	require.Subset(t, now, strings.Split(strings.TrimSpace(string(released)), "\n"))
	if *release {
		require.NoError(t, os.WriteFile(file, []byte(strings.Join(now, "\n")+"\n"), 0o644))
	}
}
