package attach

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	"github.com/coppicefs/coppice/internal/host/localrpc"
	"github.com/coppicefs/coppice/internal/socket"
)

// Each attachment has a socket in its folder, through which other processes describe and detach it.
const (
	describeMethod localrpc.Method[struct{}, Info]          = "/coppice.local.Attachment/Describe"
	detachMethod   localrpc.Method[detachRequest, struct{}] = "/coppice.local.Attachment/Detach"
)

type detachRequest struct{ Force bool }

// serveControl answers other processes in the background, until the attachment's folder is removed.
func (a *Attachment) serveControl() {
	var server localrpc.Server
	describeMethod.Handle(&server, func(context.Context, struct{}) (Info, error) { return a.Info(), nil })
	detachMethod.Handle(&server, func(_ context.Context, r detachRequest) (struct{}, error) {
		return struct{}{}, a.Detach(r.Force)
	})
	go func() {
		defer close(a.answered)
		if err := server.Serve(context.Background(), a.folder.listener); err != nil {
			a.opts.Log.Error("other processes can no longer list or detach this device",
				"device", a.info.Device, "error", err)
		}
		<-a.done
	}()
}

// errRelease1 is for an attachment whose process speaks the protocol of release 1, which this release does not.
var errRelease1 = errors.New("a process of release 1 serves it")

// explainMissingSocket tells an attachment of release 1, which has another socket, from one that is being made or
// removed. It returns any other error of a call unchanged.
func (f *folder) explainMissingSocket(ctx context.Context, info Info, callErr error) error {
	if !errors.Is(callErr, fs.ErrNotExist) {
		return callErr
	}
	conn, err := socket.Dial(ctx, f.path, release1Socket)
	if err != nil {
		return err
	}
	_ = conn.Close() // Nothing was sent.
	return fmt.Errorf("%w; detach it with that release's program, or stop using every device of that process "+
		"and run 'kill %d', which detaches them all", errRelease1, info.PID)
}
