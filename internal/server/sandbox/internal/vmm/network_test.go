package vmm

import (
	"context"
	"os"
	"os/exec"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestANewNetworksTapIsFreeWhileOtherProgramsStart(t *testing.T) {
	if n, err := NewNetwork(); err != nil {
		t.Skip("it needs root and a tun device:", err)
	} else {
		n.Close()
	}
	ctx, cancel := context.WithCancel(t.Context())
	var starters sync.WaitGroup
	defer starters.Wait()
	defer cancel()
	for range 4 {
		starters.Go(func() {
			for ctx.Err() == nil {
				_ = exec.Command("true").Run()
			}
		})
	}
	for range 50 {
		n, err := NewNetwork()
		require.NoError(t, err)
		var tap *os.File
		err = n.inside(func() (err error) {
			tap, err = openTap()
			return err
		})
		n.Close()
		require.NoError(t, err)
		require.NoError(t, tap.Close())
	}
}
