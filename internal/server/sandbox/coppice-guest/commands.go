package main

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"log"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

const (
	maxRunning = 256
	// These bound the commands that have ended and can still be joined, and their output.
	maxEnded, maxEndedBytes = 100, 8 << 20
)

// commandTable holds the commands that are running, and the latest that have ended.
type commandTable struct {
	mu  sync.Mutex
	all []*process // oldest first
}

func (t *commandTable) snapshot() []*process {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.all)
}

func (t *commandTable) find(id string) (*process, error) {
	for _, p := range slices.Backward(t.snapshot()) {
		if p.ID == id || p.pid != 0 && strconv.Itoa(p.pid) == id {
			return p, nil
		}
	}
	return nil, refuse(syscall.ESRCH, "there is no command %q", id)
}

func (t *commandTable) findRunning(id string) (*process, error) {
	p, err := t.find(id)
	if err == nil && p.exited.Load() {
		return nil, refuse(syscall.ESRCH, "the command %s has ended", id)
	}
	return p, err
}

func (t *commandTable) add(p *process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.all = append(t.all, p)
}

// forgetEnded drops the commands that nobody will ask for. Past the limits it drops the oldest, beginning with those
// whose results have been delivered. It returns how many are running.
func (t *commandTable) forgetEnded() (running int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.all = slices.DeleteFunc(t.all, func(p *process) bool { return p.delivered.Load() && !p.Background })
	var delivered, undelivered []*process
	var bytes int64
	for _, p := range t.all {
		switch {
		case p.result.Load() == nil:
			running++
			continue
		case p.delivered.Load():
			delivered = append(delivered, p)
		default:
			undelivered = append(undelivered, p)
		}
		bytes += p.output.size()
	}
	for ended := slices.Concat(delivered, undelivered); len(ended) > maxEnded || bytes > maxEndedBytes; {
		bytes -= ended[0].output.size()
		t.all = slices.DeleteFunc(t.all, func(p *process) bool { return p == ended[0] })
		ended = ended[1:]
	}
	return running
}

func (t *commandTable) run(c *call, command guest.Command) (guest.Result, error) {
	if t.forgetEnded() >= maxRunning {
		return guest.Result{}, refuse(syscall.EAGAIN, "a sandbox runs at most %d commands at once", maxRunning)
	}
	user, err := findAccount(command.User)
	if err != nil {
		return guest.Result{}, err
	}
	if err := refreshBundle(); err != nil { // Run the command anyway, since it may be the one that frees space.
		log.Print(err)
	}
	command.User = user.name
	p := &process{Command: command, started: time.Now(), output: newOutputLog()}
	output, _ := p.output.follow(0)
	defer output.stop()
	p.launch(user)
	t.add(p)

	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		defer cancel()
		if !p.exited.Load() {
			_ = p.copyInput(c.Input(), false) // A command need not read its input.
		}
		<-c.untilHangUp().Done()
	}()
	return p.stream(ctx, c, output, 0)
}

func (t *commandTable) join(c *call, r guest.Join) (guest.Result, error) {
	p, err := t.find(r.ID)
	if err != nil {
		return guest.Result{}, err
	}
	output, skipped := p.output.follow(r.Offset)
	defer output.stop()
	return p.stream(c.untilHangUp(), c, output, skipped)
}

// stream sends the process's description and then its output, and returns its result.
func (p *process) stream(ctx context.Context, c *call, output *follower, skipped int64) (guest.Result, error) {
	err := c.SendJSON(guest.KindStarted, p.describe())
	if err == nil && skipped > 0 {
		err = c.SendJSON(guest.KindSkipped, skipped)
	}
	for err == nil {
		var next chunk
		if next, err = output.next(ctx); err == nil {
			err = c.Send(next.kind, next.data)
		}
	}
	if !errors.Is(err, io.EOF) {
		return guest.Result{}, err
	}
	c.delivered = func() { p.delivered.Store(true) }
	return *p.result.Load(), nil
}

func (t *commandTable) sendInput(c *call, r guest.Input) error {
	p, err := t.findRunning(r.ID)
	if err != nil {
		return err
	}
	err = p.copyInput(c.Input(), r.KeepOpen)
	if errors.Is(err, fs.ErrClosed) || errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.EIO) {
		return refuse(syscall.EPIPE, "the input of the command %s is closed", r.ID)
	}
	return err
}

func (t *commandTable) signal(r guest.Signal) error {
	p, err := t.findRunning(r.ID)
	if err != nil {
		return err
	}
	return syscall.Kill(-p.pid, syscall.Signal(r.Number))
}

func (t *commandTable) resize(r guest.Resize) error {
	p, err := t.findRunning(r.ID)
	if err != nil {
		return err
	}
	if p.Terminal == nil {
		return refuse(syscall.EINVAL, "the command %s has no terminal", r.ID)
	}
	return resizeTerminal(p.input, r.Size)
}

func (t *commandTable) list(c *call) error {
	t.forgetEnded()
	for _, p := range t.snapshot() {
		if err := c.SendJSON(guest.KindItem, p.describe()); err != nil {
			return err
		}
	}
	return nil
}
