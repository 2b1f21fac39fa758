package engine

import (
	"context"
	"io"

	"github.com/coppicefs/coppice/engine/internal/push"
)

type (
	// PushOptions adjust Push.
	//
	// To names the receiver, as its URL does. The checkpoint that was last pushed to each receiver is kept, so that the
	// next push has a base. As is the disk's name there, if that is another. Force replaces the state of a copy that
	// has been changed there, after saving it in a checkpoint. Image sends only the files of a shared image, and shares
	// it there, which takes an administrator at both ends. Progress may be nil, and is called often.
	PushOptions = push.Options
	// PushProgress is the SentBytes so far, and how many checkpoints have been Sent of the Total that the receiver
	// lacks.
	PushProgress = push.Progress
	// Pushed is the last Progress of a push, with the Checkpoint that was pushed and the Time at which it was made.
	// LeftOut counts the older checkpoints that the receiver has removed, and so did not take again.
	Pushed = push.Pushed
)

// Push copies a checkpoint, or a disk with its checkpoints, to the Receive at the other end of a connection, which it
// closes. It sends only what the receiver lacks. The copy appears there all at once, and is durable when Push returns.
//
// If the connection is cut, Push fails with ErrUnavailable, and another call resumes. It fails with ErrExists if the
// name is another disk's there, and with ErrWouldLose if the copy there has been changed.
func (a *Access) Push(ctx context.Context, ref Ref, conn io.ReadWriteCloser, opts PushOptions) (_ Pushed, err error) {
	defer a.audit(&err, "push", ref, "to", opts.To)
	return a.engine.push.Push(ctx, a.caller, ref, conn, opts)
}

// Receive is the other end of a Push, and closes the connection too. It takes a token for the whole tenant. It verifies
// that what arrives is a sound file system, and stores it as the tenant's own, within its quota.
func (a *Access) Receive(ctx context.Context, conn io.ReadWriteCloser) (err error) {
	var ref Ref
	defer func() { a.audit(&err, "receive", ref) }()
	ref, err = a.engine.push.Receive(ctx, a.caller, conn)
	return err
}
