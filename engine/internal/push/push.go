// Package push copies trees from one store to another. Pushing a disk, copying an image and moving a tenant are all
// built on that.
//
// A tree travels as its difference from a base that the receiver has, so the two have the same items, and only their
// addresses differ. Where an item's data is also that of an item which the receiver has, the stream names that item
// instead of carrying the bytes. So what is shared at the sender is shared at the receiver.
//
// The receiver builds each tree in a staged entry, which no user can see and which outlasts a break. One op at the end
// turns the staged trees into disks and checkpoints, so nothing is ever half made.
package push

import (
	"context"
	"io"
	"sync"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/history"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// Config is what a Service needs.
type Config struct {
	Store   *store.Store
	Catalog *catalog.Catalog
	History *history.History
	// IndexBytes is about the most memory in which one sender notes what its receiver has.
	IndexBytes int64
}

// Service is one store's end of every push and move. It is safe for concurrent use.
type Service struct {
	Config

	mu        sync.Mutex
	receiving map[*auth.Tenant]int // counts the streams that each tenant is receiving
}

// New returns a Service.
func New(config Config) *Service { return &Service{Config: config, receiving: map[*auth.Tenant]int{}} }

// Progress is how far a push or a move has come.
type Progress struct {
	// SentBytes is what has crossed the network.
	SentBytes int64
	// Sent and Total count the checkpoints, or the trees of a move, that the receiver lacked.
	Sent, Total int
}

// converse runs one end of a stream, and closes the connection. Work's context also ends with the caller's token.
func (s *Service) converse(
	ctx context.Context, caller *auth.Caller, conn io.ReadWriteCloser, work func(context.Context) error,
) error {
	defer conn.Close()
	ctx, done, err := s.Store.Lifetime().BeginCall(ctx)
	if err != nil {
		return err
	}
	defer done()
	working, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(caller.Context(), cancel)()
	context.AfterFunc(working, func() { _ = conn.Close() })
	err = work(working)
	if ended := caller.Check(ctx); err != nil && ended != nil {
		return ended
	}
	return err
}

func (s *Service) requireFormat() error {
	if s.Store.Format() < catalog.StagingFormat {
		return errs.New(errs.ErrNewerFormat, "the cluster still has a node of an older release; upgrade them all first")
	}
	return nil
}
