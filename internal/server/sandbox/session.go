package sandbox

import (
	"context"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/egress"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/vmm"
)

// session is one run of a sandbox's VM. A caller of its methods must hold the sandbox's lock, except for the methods
// that only call the agent.
type session struct {
	*box
	currentRecord atomic.Pointer[record.Record] // box.rec, for readers that do not hold the lock
	alive         context.Context               // ends, with the reason, when the VM does
	end           context.CancelCauseFunc

	root      *attach.Attachment
	network   *vmm.Network
	authority *egress.Authority
	proxy     *egress.Proxy
	vm        vmm.VM
	mounts    []*workspaceMount
	tries     []*client.Attempt // those of its workspaces, during a try
	leftByTry []string          // what those left, as checkpoints, if the session's end has undone them

	recordTouched bool // set once the stored record may have been changed
	began         time.Time
	wakeID        string // the ID of the last Wake

	machine          *attach.Image // open while the VM starts, and afterwards if it has mapped its memory from there
	mappedCheckpoint string        // the checkpoint of the machine disk that the VM has mapped, if any
	releaseMemory    func()        // set with mappedCheckpoint
	pages            *pageSums     // nil until the session has stored or loaded some
	pagesCheckpoint  string        // the checkpoint of the machine disk that pages describes

	agentVersion int
	attached     sync.Map // for the agent of release 1, the connection of each running command, by id

	mu       sync.Mutex
	calls    map[*guestCall]struct{}
	lastCall time.Time
}

func newSession(b *box) *session {
	own := *b
	s := &session{box: &own, calls: map[*guestCall]struct{}{}}
	s.alive, s.end = context.WithCancelCause(context.Background())
	return s
}

// release ends the VM, and frees whatever the session has set up so far.
func (s *session) release(cause error) {
	if s.alive.Err() != nil {
		return
	}
	s.end(cause)
	if s.vm != nil {
		s.vm.Process().Kill()
	}
	s.closeWorkspaces()
	var err error
	s.leftByTry, err = s.endWorkspaceTries(engine.TryFailed)
	s.logFailure(err)
	if s.releaseMemory != nil {
		s.releaseMemory()
	}
	s.closeMachine()
	if s.proxy != nil {
		s.proxy.Close()
	}
	if s.network != nil {
		s.network.Close()
	}
	if s.root != nil {
		_ = s.root.Detach(true) // A report promises only what a checkpoint or a sync has covered.
	}
	s.logFailure(os.RemoveAll(s.folder()))
	_ = s.h.reserve(-s.settings().GetMemory()) // Giving memory back cannot fail.
	s.h.mu.Lock()
	defer s.h.mu.Unlock()
	delete(s.h.running, s.key)
}

func (s *session) closeMachine() {
	if s.machine != nil {
		_ = s.machine.Close() // It is only read.
		s.machine = nil
	}
}

func (s *session) pause(why string) error {
	var name string
	if err := s.capture(func(snapshot *record.Snapshot) error {
		name = snapshot.GetCheckpoint()
		return s.update(func(rec *record.Record) { markPaused(rec, snapshot, pausedReport(why, snapshot)) })
	}); err != nil {
		return err
	}
	if s.rec.GetSnapshot().GetSynced() { // Otherwise some writes may be only in the stored memory.
		for _, m := range s.mounts {
			s.logFailure(m.process.CloseFiles())
		}
	}
	s.release(failure(connect.CodeAborted,
		"%s was paused (%s); its commands will continue after a resume, and can then be joined", s.name, why))
	s.dropCheckpoints(name)
	return nil
}

func (s *session) stop(why string) error {
	haltErr := s.callAgent(guest.Request{Halt: true})
	if haltErr != nil {
		why += fmt.Sprintf(", and did not shut down cleanly: %v", haltErr)
	}
	defer s.release(failure(connect.CodeAborted, "%s was stopped", s.name))
	s.vm.Process().Kill()
	return s.update(func(rec *record.Record) {
		markEnded(rec, stateStopped, stoppedReport(why, timestamppb.Now(), haltErr == nil))
	})
}

// causeOfDeath says why the VM, its disk or a workspace has failed. It is empty while they all work.
func (s *session) causeOfDeath() string {
	if failed := s.root.Info().Error; failed != "" {
		return "its root disk failed: " + failed
	}
	select {
	case <-s.vm.Process().Ended():
		return s.vm.Process().Outcome()
	default:
		return s.workspaceFailure()
	}
}

// endIfDead records a dead VM and releases its session. It reports whether the session has ended.
func (s *session) endIfDead() bool {
	if why := s.causeOfDeath(); why != "" && s.alive.Err() == nil {
		s.vm.Process().Kill()
		s.log.Warn("the VM has died", "cause", why, "console", s.vm.Process().ConsoleTail())
		// Once the lease is lost, the record may be another node's.
		if now, err := s.h.records.load(context.Background(), s.key); err == nil && now.GetRunBy() == s.h.runID {
			s.logFailure(s.update(func(rec *record.Record) { markEnded(rec, stateDied, vmDiedReport(why)) }))
		}
		s.release(failure(connect.CodeAborted, "%s has died: %s", s.name, why))
	}
	return s.alive.Err() != nil
}
