package store

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is how a store's owner answers a server that is starting on its bucket, and hands the store over without
// losing an acknowledged write. ask.go is the other side.

const (
	// questionPollInterval is how often an owner looks for a question. It is well below DefaultTakeOverWait.
	questionPollInterval = 2 * time.Second
	// AskerTimeout is how long an asker may be silent before the owner takes it for gone.
	AskerTimeout = 10 * time.Second
)

// handOver is an owner's state in the exchange.
type handOver struct {
	running  atomic.Bool // a hand-over is under way
	released atomic.Bool // it has put every acknowledged write in the bucket, and takes no more

	stopAnswering func()

	mu       sync.Mutex
	question *record.Question // the last one answered
	answerID uint64
	answered time.Time
	refusal  string // why the last hand-over failed
	refused  uint64 // the asker that it failed for
}

// askerIsWaiting reports whether a question has come lately.
func (h *handOver) askerIsWaiting() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return time.Since(h.answered) < AskerTimeout
}

// startAnswering polls the bucket for questions. That outlasts the other background work, so that an owner is not
// taken for dead during its last flush.
func (s *Store) startAnswering() {
	ctx, cancel := context.WithCancel(context.Background())
	var answering sync.WaitGroup
	s.handOver.stopAnswering = func() {
		cancel()
		answering.Wait()
	}
	answering.Go(func() {
		for {
			interval := questionPollInterval
			if s.handOver.askerIsWaiting() {
				interval = answerPollInterval
			}
			select {
			case <-time.After(interval):
			case <-ctx.Done():
				return
			}
			// An attempt that hangs must leave time for another. If the bucket is failing, flushes report that.
			attempt, cancel := context.WithTimeout(ctx, 2*questionPollInterval)
			_ = s.answerQuestion(attempt)
			cancel()
		}
	})
}

// answerQuestion answers a question that is new. It begins a hand-over only once the asker has read an answer, since
// the question may have been left by a start that has long gone.
func (s *Store) answerQuestion(ctx context.Context) error {
	if errors.Is(s.journal.Err(), errs.ErrFenced) {
		return nil
	}
	question, err := s.packs.Question(ctx)
	if err != nil || question.GetAsker() == s.askerID {
		return err
	}
	answer, confirmed := s.handOver.answerTo(question)
	if answer == nil {
		return nil
	}
	if confirmed && s.handOver.running.CompareAndSwap(false, true) {
		s.startHandOver(question)
	}
	return s.packs.Reply(ctx, answer)
}

// answerTo returns nil for a question that has had its answer. It also reports whether the question confirms a request
// for the store.
func (h *handOver) answerTo(question *record.Question) (answer *record.Answer, confirmed bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if question.GetAsker() == 0 ||
		question.GetAsker() == h.question.GetAsker() && question.GetNumber() == h.question.GetNumber() {
		return nil, false
	}
	answer = &record.Answer{Id: lineage.NewID(), Asker: question.GetAsker()}
	if question.GetAsker() == h.refused {
		answer.Refusal = h.refusal
	}
	confirmed = question.GetHandOver() && answer.GetRefusal() == "" &&
		question.GetHeard() == h.answerID && time.Since(h.answered) < AskerTimeout
	h.question, h.answerID, h.answered = question, answer.GetId(), time.Now()
	return answer, confirmed
}

func (h *handOver) refuse(asker uint64, reason error) {
	const maxRefusal = 500 // characters
	h.mu.Lock()
	defer h.mu.Unlock()
	h.refused, h.refusal = asker, strings.ToValidUTF8(fmt.Sprintf("%.*s", maxRefusal, reason), "?")
}

// startHandOver runs a hand-over in the background. It does nothing once the Store is closing, since Close releases the
// store too.
func (s *Store) startHandOver(question *record.Question) {
	ctx, done, err := s.life.BeginCall(context.Background())
	if err != nil {
		return
	}
	go func() {
		defer done()
		defer s.handOver.running.Store(false)
		s.opts.Log.Info("handing the store over", "host", question.GetHost())
		err := s.stopWritesAndRelease(ctx, question.GetHost())
		if err == nil {
			s.awaitSuccessor(ctx)
		} else if ctx.Err() == nil {
			s.opts.Log.Error("the store cannot be handed over", "error", err)
			s.handOver.refuse(question.GetAsker(), err)
		}
		s.takeWritesAgain(ctx)
	}()
}

// stopWritesAndRelease returns once the bucket has every acknowledged write, and HEAD says so.
func (s *Store) stopWritesAndRelease(ctx context.Context, host string) error {
	refusal := errs.New(errs.ErrFenced, "this server is handing its store over to one on %q", host)
	if err := s.stopWrites(ctx, refusal); err != nil {
		return err
	}
	s.handOver.released.Store(true)
	return s.packs.SetReleased(ctx, true)
}

// stopWrites fails all further ops with the given error, and returns once the bucket has the earlier ones. In a cluster
// it also makes any later leader claim the bucket before it serves.
func (s *Store) stopWrites(ctx context.Context, refusal error) error {
	if s.Format() < 2 {
		return errors.New("its cluster has nodes of release 1, which would go on acknowledging writes; " +
			"finish the upgrade, or flush and stop the cluster")
	}
	// The first flush shows that flushing works, and leaves little for the second, during which writes are refused.
	if err := s.flushEverything(ctx); err != nil {
		return err
	}
	s.journal.RefuseOps(refusal)
	if s.term != nil {
		if err := s.term.SetHandingOver(ctx, true); err != nil {
			return err
		}
	}
	return s.flushEverything(ctx)
}

// awaitSuccessor returns once another server has claimed the store, or the asker has gone.
func (s *Store) awaitSuccessor(ctx context.Context) {
	for s.handOver.askerIsWaiting() && s.life.Await(time.After(answerPollInterval), nil) {
		if errors.Is(s.packs.Verify(ctx), errs.ErrFenced) {
			return
		}
	}
}

// takeWritesAgain undoes a hand-over that nobody has completed. If HEAD may say that the store is released, it keeps
// trying until the bucket has answered.
func (s *Store) takeWritesAgain(ctx context.Context) {
	for s.handOver.released.Load() {
		err := s.packs.SetReleased(ctx, false)
		if err == nil {
			s.handOver.released.Store(false)
			s.opts.Log.Warn("no other server has claimed the store, so this one takes writes again")
		} else if errors.Is(err, errs.ErrFenced) || !s.life.Await(time.After(time.Second), nil) {
			return
		}
	}
	if s.term != nil && s.term.SetHandingOver(ctx, false) != nil {
		s.term.Resign() // The next leader claims the bucket, and then clears the setting.
		return
	}
	s.journal.RefuseOps(nil)
}
