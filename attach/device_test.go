//go:build e2e

package attach

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/engine"
)

// This test needs root. Package e2e tests attachments far more, but through a program that has no race detector.

func TestADeviceIsWrittenListedResizedAndDetachedAtOnce(t *testing.T) {
	s := newTestServer(t)
	attached, err := Attach(t.Context(), s.client, "a", Options{})
	require.NoError(t, err)
	defer func() { _ = attached.Detach(true) }() // This is for a test that fails early.
	info := attached.Info()

	var busy errgroup.Group
	busy.Go(func() error {
		// A process that serves a device must not wait on it, so another one writes.
		write := exec.Command("dd", "of="+info.Device, "bs=4096", "iflag=fullblock", "oflag=direct", "status=none")
		write.Stdin = strings.NewReader(strings.Repeat("written\n", 1<<15))
		return write.Run()
	})
	busy.Go(func() error {
		_, err := s.Checkpoint(t.Context(), "a", engine.CheckpointOptions{Name: "during"})
		return err
	})
	busy.Go(func() error {
		_, err := s.Resize(t.Context(), "a", 2*diskSize, engine.ResizeOptions{})
		return err
	})
	busy.Go(func() error {
		all, err := List(t.Context())
		if err == nil && !slices.Contains(all, info) {
			return fmt.Errorf("%v lacks %v", all, info)
		}
		return err
	})
	require.NoError(t, busy.Wait())

	s.restart()
	require.NoError(t, attached.session.AwaitServer(t.Context()))
	detached, err := Detach(t.Context(), s.client, info.Device, false)
	require.NoError(t, err)
	require.Equal(t, info, detached)
	<-attached.Done()
	require.True(t, strings.Repeat("written\n", 1<<15) == string(s.read(engine.Ref{Disk: "a"}, 8<<15)))
}
