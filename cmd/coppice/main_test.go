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

	"github.com/coppicefs/coppice/internal/launch"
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
					if time.Sleep(10 * time.Millisecond); time.Now().After(deadline) {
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

func TestSizesReadAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]size{
		"20GiB": 20 << 30, "20G": 20 << 30, "20 gb": 20 << 30, " 20\u00a0Gi ": 20 << 30, "1.5t": 3 << 39,
		".5k": 512, "4096": 4096, "512B": 512, "0": 0, "1e": 1 << 60,
	} {
		var got size
		require.NoError(t, got.Set(text), text)
		require.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "G", "-1G", "1,5G", "1.2.3", "20 gigs", "1e3", "NaN", "2E", "99999999999999999999"} {
		require.Error(t, new(size).Set(text), text)
	}
}

func TestDurationsReadAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"0": 0, "0s": 0, "90s": 90 * time.Second, "12H": 12 * time.Hour, " 7 d": 7 * 24 * time.Hour, "1h 30m": 90 * time.Minute,
	} {
		var got duration
		require.NoError(t, got.Set(text), text)
		require.Equal(t, want, got.Duration, text)
	}
	for _, text := range []string{"", "5", "-1s", "soon", "9999999999d"} {
		require.Error(t, new(duration).Set(text), text)
	}
}

func TestUsersTextCannotDriveTheTerminal(t *testing.T) {
	require.Equal(t, `é 🌳\x1b[2J\n\t\xff\u202e`, oneLine("é 🌳\x1b[2J\n\t\xff\u202e"))
}
