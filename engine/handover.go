package engine

import (
	"context"
	"errors"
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
	// askerTimeout is how long an asker may be silent before the owner takes it for gone.
	askerTimeout = 10 * time.Second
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
	return time.Since(h.answered) < askerTimeout
}

// startAnswering outlasts the other background work, so that an owner is not taken for dead during its last flush.
func (e *Engine) startAnswering() {
	ctx, cancel := context.WithCancel(context.Background())
	var answering sync.WaitGroup
	e.handOver.stopAnswering = func() {
		cancel()
		answering.Wait()
	}
	answering.Go(func() {
		for {
			interval := questionPollInterval
			if e.handOver.askerIsWaiting() {
				interval = answerPollInterval
			}
			select {
			case <-time.After(interval):
			case <-ctx.Done():
				return
			}
			// An attempt that hangs must leave time for another. If the bucket is failing, flushes report that.
			attempt, cancel := context.WithTimeout(ctx, 2*questionPollInterval)
			_ = e.answerQuestion(attempt)
			cancel()
		}
	})
}

// answerQuestion answers a question that is new. It begins a hand-over only once the asker has read an answer, since
// the question may have been left by a start that has long gone.
func (e *Engine) answerQuestion(ctx context.Context) error {
	if errors.Is(e.journal.Err(), ErrFenced) {
		return nil
	}
	question, err := e.packs.Question(ctx)
	if err != nil {
		return err
	}
	answer, confirmed := e.handOver.answerTo(question)
	if answer == nil {
		return nil
	}
	if confirmed && e.handOver.running.CompareAndSwap(false, true) {
		e.startHandOver(question)
	}
	return e.packs.Reply(ctx, answer)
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
		question.GetHeard() == h.answerID && time.Since(h.answered) < askerTimeout
	h.question, h.answerID, h.answered = question, answer.GetId(), time.Now()
	return answer, confirmed
}

func (h *handOver) refuse(asker uint64, reason error) {
	const maxRefusal = 1000
	h.mu.Lock()
	defer h.mu.Unlock()
	h.refused, h.refusal = asker, validText(reason.Error(), maxRefusal)
}

// startHandOver does nothing once the engine is closing, since that releases the store too.
func (e *Engine) startHandOver(question *record.Question) {
	ctx, done, err := e.beginLongCall(context.Background())
	if err != nil {
		return
	}
	go func() {
		defer done()
		defer e.handOver.running.Store(false)
		e.opts.Log.Info("handing the store over", "host", question.GetHost())
		err := e.stopWritesAndRelease(ctx, question.GetHost())
		if err == nil {
			e.awaitSuccessor(ctx)
		} else if ctx.Err() == nil {
			e.opts.Log.Error("the store cannot be handed over", "error", err)
			e.handOver.refuse(question.GetAsker(), err)
		}
		e.takeWritesAgain(ctx)
	}()
}

// stopWritesAndRelease returns once the bucket has every acknowledged write, and HEAD says so.
func (e *Engine) stopWritesAndRelease(ctx context.Context, host string) error {
	if e.storeFormat() < 2 {
		return errors.New("its cluster has nodes of release 1, which would go on acknowledging writes; " +
			"finish the upgrade, or flush and stop the cluster")
	}
	// The first flush shows that flushing works, and leaves little for the second, during which writes are refused.
	if err := e.flushEverything(ctx); err != nil {
		return err
	}
	e.journal.RefuseOps(errs.New(ErrFenced, "this server is handing its store over to one on %q", host))
	if e.term != nil {
		if err := e.term.SetHandingOver(ctx, true); err != nil {
			return err
		}
	}
	if err := e.flushEverything(ctx); err != nil {
		return err
	}
	e.handOver.released.Store(true)
	return e.packs.SetReleased(ctx, true)
}

// awaitSuccessor returns once another server has claimed the store, or the asker has gone.
func (e *Engine) awaitSuccessor(ctx context.Context) {
	for e.handOver.askerIsWaiting() && e.await(time.After(answerPollInterval), nil) {
		if errors.Is(e.packs.Verify(ctx), ErrFenced) {
			return
		}
	}
}

// takeWritesAgain undoes a hand-over that nobody has completed. If HEAD may say that the store is released, it keeps
// trying until the bucket has answered.
func (e *Engine) takeWritesAgain(ctx context.Context) {
	for e.handOver.released.Load() {
		err := e.packs.SetReleased(ctx, false)
		if err == nil {
			e.handOver.released.Store(false)
			e.opts.Log.Warn("no other server has claimed the store, so this one takes writes again")
		} else if errors.Is(err, ErrFenced) || !e.await(time.After(time.Second), nil) {
			return
		}
	}
	if e.term != nil && e.term.SetHandingOver(ctx, false) != nil {
		e.term.Resign() // The next leader claims the bucket, and then clears the setting.
		return
	}
	e.journal.RefuseOps(nil)
}

// releaseStore is the end of a clean stop. Once HEAD says that the bucket has everything, a take-over need not wait.
// If that fails, a take-over waits as it does after a crash.
func (e *Engine) releaseStore() {
	if e.opts.founding || e.inFolder() && len(e.allHomes()) == 0 { // No other server can want that folder.
		return
	}
	var err error
	if !e.inFolder() {
		ctx, cancel := context.WithTimeout(context.Background(), cleanUpTimeout)
		defer cancel()
		err = e.packs.SetReleased(ctx, true)
	}
	if err == nil {
		err = e.dir.owner.update(func(next *record.Owner) { next.Released = true })
	}
	if err != nil {
		e.opts.Log.Warn("the store was not released, so the next server to claim it asks first", "error", err)
	}
}

// cancelHandOver is for a leader whose predecessor had begun a hand-over. The store may have its new owner by now, so
// this leader serves nothing until it has claimed the bucket.
func (e *Engine) cancelHandOver() error {
	if !e.group.Settings().GetHandingOver() {
		return nil
	}
	if err := patiently(e.packs.Verify); err != nil {
		return err
	}
	return e.term.SetHandingOver(e.closing, false)
}
