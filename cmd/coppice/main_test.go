package main

import (
	"errors"
	"net"
	"os/exec"
	"strconv"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

func TestMain(m *testing.M) { testscript.Main(m, map[string]func(){"coppice": main}) }

func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			env.Setenv("COPPICE_DATA", env.WorkDir+"/data")
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			addresses, err := launch.FreeAddresses(3)
			for i, address := range addresses {
				_, port, _ := net.SplitHostPort(address)
				env.Setenv("PORT_"+"ABC"[i:i+1], port)
			}
			return err
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			// ready waits for the server.
			"ready": func(ts *testscript.TestScript, _ bool, _ []string) {
				for deadline := time.Now().Add(time.Minute); ts.Exec("coppice", "status") != nil; {
					time.Sleep(10 * time.Millisecond)
					if time.Now().After(deadline) {
						ts.Fatalf("the server never answered")
					}
				}
			},
			// exits runs coppice, and requires the given exit status.
			"exits": func(ts *testscript.TestScript, _ bool, args []string) {
				exit, failed := errors.AsType[*exec.ExitError](ts.Exec("coppice", args[1:]...))
				if !failed || strconv.Itoa(exit.ExitCode()) != args[0] {
					ts.Fatalf("want exit status %s, got %v", args[0], exit)
				}
			},
		},
	})
}

func TestUsersTextCannotDriveTheTerminal(t *testing.T) {
	require.Equal(t, `é 🌳\x1b[2J\n\t\xff\u202e`, oneLine("é 🌳\x1b[2J\n\t\xff\u202e"))
}
