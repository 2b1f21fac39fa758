//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/host/mountd"
	"github.com/coppicefs/coppice/internal/host/supervise"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// binDir holds the program under test.
var binDir string

func TestMain(m *testing.M) {
	if os.Geteuid() != 0 {
		fmt.Println("these tests need root; run them with make e2e")
		os.Exit(1)
	}
	binDir = must(os.MkdirTemp("", "coppice-bin"))
	defer os.RemoveAll(binDir)
	must(0, os.Chmod(binDir, 0o755))
	build := exec.Command("go", "build", "-buildvcs=false", "-tags", "disable_grpc_modules", "-o", binDir,
		"../cmd/coppice")
	build.Env, build.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	must(0, build.Run())
	m.Run()
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// need skips a test whose programs are missing, or in CI fails it.
func need(t *testing.T, programs ...string) {
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil && os.Getenv("CI") != "" {
			t.Fatalf("%s is missing; run make e2e-deps", program)
		} else if err != nil {
			t.Skipf("%s is missing; run make e2e-deps", program)
		}
	}
}

// site is a scratch directory with a server.
type site struct {
	*launch.Server
	t     *testing.T
	dir   string
	data  string
	flags []string
}

// newSite returns a site with no server running. Its directory is open to other users.
func newSite(t *testing.T) *site {
	s := &site{t: t, dir: must(os.MkdirTemp("", "coppice-e2e"))}
	s.data = s.path("data")
	require.NoError(t, os.Chmod(s.dir, 0o755))
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the server's log:\n%s", s.log())
		}
		if s.Server != nil {
			if err := s.Stop(); err != nil {
				t.Error(err)
			}
		}
		launch.RemoveMounts(func(r mountd.Record) bool {
			return r.DataDir != "" && strings.HasPrefix(r.Dir, s.dir+"/")
		})
		for _, m := range must(mountinfo.GetMounts(mountinfo.PrefixFilter(s.dir))) {
			t.Errorf("%s was left mounted (unmounting: %v)", m.Mountpoint, unix.Unmount(m.Mountpoint, unix.MNT_DETACH))
		}
		require.NoError(t, os.RemoveAll(s.dir))
	})
	return s
}

// serving starts a server with the disk "work" mounted at the directory of that name.
func serving(t *testing.T, flags ...string) *site {
	s := newSite(t)
	s.flags = flags
	s.start()
	s.sh("coppice create work && coppice mount work work")
	return s
}

func (s *site) path(name string) string { return filepath.Join(s.dir, name) }

func (s *site) log() string {
	text, _ := os.ReadFile(s.path("server.log"))
	return string(text)
}

func (s *site) start() {
	server := must(launch.Spawn(
		[]string{"env", s.mark()}, filepath.Join(binDir, "coppice"), s.data, s.path("server.log"), s.flags...))
	require.NoError(s.t, server.Await())
	s.Server = server
}

// stop also removes the server's mounts, until its next start.
func (s *site) stop() {
	require.NoError(s.t, s.Stop())
	s.Server = nil
}

// terminate leaves the server's mounts waiting for it.
func (s *site) terminate() {
	require.NoError(s.t, s.Terminate())
	s.Server = nil
}

func (s *site) restart() {
	s.terminate()
	s.start()
}

func (s *site) crash() {
	s.Kill()
	s.start()
}

// mark returns a variable that gives the site's mounts and attachments a daemon of their own, as a try's mark does.
func (s *site) mark() string { return supervise.MarkPrefix + "SITE=" + s.dir + "/" }

func (s *site) command(script string) *exec.Cmd {
	cmd := exec.Command("bash", "-euo", "pipefail", "-c", script)
	cmd.Dir = s.dir
	cmd.Env = append(os.Environ(), "PATH="+binDir+":"+os.Getenv("PATH"), "COPPICE_DATA="+s.data, s.mark(),
		"COPPICE_HOST_CACHE="+filepath.Join(s.dir, "host-cache"),
		"GIT_CONFIG_GLOBAL=/dev/null", "GIT_AUTHOR_NAME=test", "GIT_AUTHOR_EMAIL=test@example.invalid",
		"GIT_COMMITTER_NAME=test", "GIT_COMMITTER_EMAIL=test@example.invalid", "GOPROXY=off", "GOFLAGS=-buildvcs=false")
	return cmd
}

// sh runs a script in the site's directory, and returns its output. Any failing command fails the test.
func (s *site) sh(format string, args ...any) string {
	s.t.Helper()
	script := fmt.Sprintf(format, args...)
	output, err := s.command(script).CombinedOutput()
	require.NoError(s.t, err, "%s\n%s", script, output[max(0, len(output)-4000):])
	return strings.TrimSpace(string(output))
}

// fails runs a script that must exit 1 and print the message.
func (s *site) fails(script, message string) {
	s.t.Helper()
	cmd := s.command(script)
	output, _ := cmd.CombinedOutput()
	require.Contains(s.t, string(output), message)
	require.Equal(s.t, 1, cmd.ProcessState.ExitCode(), "%s", output)
}

// liveBytes returns the store's live bytes. It checks the store first, which brings that figure up to date.
func (s *site) liveBytes() int64 {
	s.sh("coppice check")
	return must(s.GetStatus(s.t.Context(), &coppicev1.GetStatusRequest{})).GetLiveBytes()
}

// open opens a file until the test ends, if nothing closes it sooner.
func (s *site) open(name string, flags int) *os.File {
	f := must(os.OpenFile(s.path(name), flags, 0o644))
	s.t.Cleanup(func() { _ = f.Close() })
	return f
}

// loopMount mounts the ext4 in an image file at dir, and returns a function that undoes it.
func (s *site) loopMount(image, dir string) (unmount func()) {
	device := s.sh("losetup --find --show --direct-io=on %s", image)
	done := false
	unmount = func() {
		if !done {
			done = true
			s.sh("umount %s || true; losetup -d %s", dir, device)
		}
	}
	s.t.Cleanup(unmount)
	s.sh("mkdir -p %[2]s && mount -t ext4 %[1]s %[2]s", device, dir)
	return unmount
}
