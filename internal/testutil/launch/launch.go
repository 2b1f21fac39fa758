// Package launch runs servers and object stores as child processes, for the end-to-end tests and the benchmarks.
package launch

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/host/mountd"
	"github.com/coppicefs/coppice/internal/socket"
)

const timeout = time.Minute

// Server is a running `coppice serve`.
type Server struct {
	*client.Client
	DataDir string
	// Startup is how long it took to answer.
	Startup time.Duration

	logFile string
	began   time.Time
	cmd     *exec.Cmd
	exited  chan struct{}
	result  error
}

// Start runs a server on dataDir, with its log appended to logFile, and waits until it answers.
func Start(binary, dataDir, logFile string, flags ...string) (*Server, error) {
	s, err := Spawn(nil, binary, dataDir, logFile, flags...)
	if err == nil {
		err = s.Await()
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

// Spawn is like Start, but does not wait, which suits the nodes of a cluster. If a wrapper is given, it runs the server
// through that command, which must exec its arguments.
func Spawn(wrapper []string, binary, dataDir, logFile string, flags ...string) (*Server, error) {
	log, err := os.OpenFile(logFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	s := &Server{DataDir: dataDir, logFile: logFile, exited: make(chan struct{})}
	if s.Client, err = client.New(client.Options{DataDir: dataDir}); err != nil {
		return nil, err
	}
	args := slices.Concat(wrapper, []string{binary, "serve", "--data", dataDir}, flags)
	s.cmd = exec.Command(args[0], args[1:]...)
	s.cmd.Stderr, s.cmd.SysProcAttr = log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	s.began = time.Now()
	if err := s.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		s.result = s.cmd.Wait()
		close(s.exited)
	}()
	return s, nil
}

// Await returns once the server answers.
func (s *Server) Await() error {
	for s.Startup < timeout {
		_, err := s.GetStatus(context.Background(), &coppicev1.GetStatusRequest{})
		s.Startup = time.Since(s.began)
		if err == nil {
			return nil
		}
		select {
		case <-s.exited:
			text, _ := os.ReadFile(s.logFile)
			return fmt.Errorf("the server exited (%w): %s", s.result, text)
		case <-time.After(2 * time.Millisecond):
		}
	}
	s.Kill()
	return errors.New("the server never answered")
}

// PID returns the id of the server's process.
func (s *Server) PID() int { return s.cmd.Process.Pid }

// Signal sends the server a signal.
func (s *Server) Signal(signal os.Signal) error { return s.cmd.Process.Signal(signal) }

// Freeze returns once every thread of the server has stopped, which on a busy machine is well after the signal.
func (s *Server) Freeze() error {
	if err := s.Signal(syscall.SIGSTOP); err != nil {
		return err
	}
	return unix.Waitid(unix.P_PID, s.cmd.Process.Pid, nil, unix.WSTOPPED|unix.WNOWAIT, nil)
}

// Thaw undoes Freeze.
func (s *Server) Thaw() error { return s.Signal(syscall.SIGCONT) }

// Stop is like Terminate, and also removes the mounts that the server leaves. Its next start makes them again.
func (s *Server) Stop() error {
	err := s.Terminate()
	RemoveMounts(func(r mountd.Record) bool { return r.DataDir == s.DataDir })
	return err
}

// RemoveMounts unmounts the mounts that match, by force. Their servers must be down.
func RemoveMounts(match func(mountd.Record) bool) {
	records, _ := mountd.List() // A caller that cares checks the mount table.
	for _, dir := range slices.Backward(slices.Sorted(maps.Keys(records))) {
		if match(records[dir]) {
			// After a crash, this reports that writes may be lost.
			_, _ = mountd.Unmount(context.Background(), &coppicev1.UnmountRequest{Dir: dir, Force: true})
		}
	}
}

// Terminate sends SIGTERM, and fails unless the server then exits cleanly.
func (s *Server) Terminate() error {
	s.Close()                                 // Otherwise the server would give this idle connection a second to close.
	_ = s.cmd.Process.Signal(syscall.SIGTERM) // If it has already exited, the result says how.
	select {
	case <-s.exited:
		return s.result
	case <-time.After(timeout):
		s.Kill()
		return errors.New("the server did not stop")
	}
}

// Kill ends the server at once, as a crash would. Its mounts wait for the next start.
func (s *Server) Kill() {
	_ = s.cmd.Process.Kill()
	<-s.exited
}

// NBD returns the URI of an export.
func (s *Server) NBD(ref string) string {
	return "nbd+unix:///" + ref + "?socket=" + filepath.Join(s.DataDir, socket.NBD)
}

// PeakMemory returns the server's peak resident size.
func (s *Server) PeakMemory() (int64, error) { return s.counter("status", "VmHWM:", 1<<10) }

// Memory returns the server's resident size.
func (s *Server) Memory() (int64, error) { return s.counter("status", "VmRSS:", 1<<10) }

// OwnMemory is Memory without the pages of the program's file, which the kernel can drop at any time.
func (s *Server) OwnMemory() (int64, error) { return s.counter("status", "RssAnon:", 1<<10) }

// BytesWritten returns how many bytes the server has caused to be written to the host's disk.
func (s *Server) BytesWritten() (int64, error) { return s.counter("io", "write_bytes:", 1) }

func (s *Server) counter(file, name string, unit int64) (int64, error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", s.cmd.Process.Pid, file))
	for line := range strings.Lines(string(text)) {
		if fields := strings.Fields(line); len(fields) > 1 && fields[0] == name {
			n, err := strconv.ParseInt(fields[1], 10, 64)
			return n * unit, err
		}
	}
	return 0, errors.Join(err, fmt.Errorf("the kernel does not report %s", name))
}
