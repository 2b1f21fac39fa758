package engine

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"time"
)

// randomFor returns a generator that depends only on a seed and some labels. Goroutines that run at the same instant do
// so in any order, so they would get different numbers each time from a generator that they shared.
func randomFor(seed uint64, labels ...any) *rand.Rand {
	return rand.New(rand.NewChaCha8(sha256.Sum256(fmt.Appendln(nil, seed, labels))))
}

// period is a label that changes every tenth of a second. An event that comes a little earlier or later in another run
// mostly gets the same label, so small differences between runs do not grow.
func period() int64 { return time.Now().UnixMilli() / 100 }

// wires is the network between simulated nodes. Once a connection's hellos are through, each write arrives
// whole or not at all, and in any order.
type wires struct {
	mu     sync.Mutex
	seed   uint64
	cut    map[[2]string]bool // from, to
	delay  time.Duration      // the most
	losses int                // in a hundred
	runs   map[string]*run    // by address
}

func (w *wires) locked(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	do()
}

func (w *wires) dialer(from *run) func(context.Context, string) (net.Conn, error) {
	return func(ctx context.Context, address string) (net.Conn, error) { return w.dial(ctx, from, address) }
}

func (w *wires) dial(ctx context.Context, from *run, address string) (net.Conn, error) {
	var to *run
	w.locked(func() { to = w.runs[address] })
	if time.Sleep(time.Millisecond); to == nil || to.dead() || ctx.Err() != nil {
		return nil, errUnplugged
	} else if to.key != from.key {
		return nil, ErrWrongKey
	}
	near, far := newWire(w, from, to), newWire(w, to, from)
	near.other, far.other, far.answers = far, near, true
	go to.Accept(far)
	return near, nil
}

// wire is one end of a connection.
type wire struct {
	net.Conn
	wires    *wires
	from, to *run
	other    *wire
	answers  bool // it is the end that was called, and all that it writes arrives in order
	writes   int
	latency  time.Duration
	period   int64
	rng      *rand.Rand // of that period
	arrived  chan []byte
	unread   bytes.Reader
	closed   context.Context
	close    context.CancelFunc
}

func newWire(w *wires, from, to *run) *wire {
	end := &wire{wires: w, from: from, to: to, arrived: make(chan []byte, 4096)}
	end.latency = 100*time.Microsecond + time.Duration(randomFor(w.seed, from.address, to.address).IntN(20_000))
	end.closed, end.close = context.WithCancel(context.Background())
	return end
}

const helloWrites = 2

// fate decides what happens to the next write. Each pair of nodes has its own least delay, so that few events share
// an instant.
func (w *wire) fate() (delay time.Duration, lost, cut bool) {
	network, route := w.wires, [2]string{w.from.address, w.to.address}
	if now := period(); now != w.period {
		w.period, w.rng = now, randomFor(network.seed, route, w.answers, now)
	}
	network.locked(func() {
		delay = w.latency + time.Duration(w.rng.Int64N(int64(network.delay)+1))
		lost, cut = w.rng.IntN(100) < network.losses, network.cut[route]
	})
	return delay, lost, cut || w.from.dead()
}

func (w *wire) Write(p []byte) (int, error) {
	delay, lost, cut := w.fate()
	packet := bytes.Clone(p)
	switch w.writes++; {
	case w.closed.Err() != nil || w.other.closed.Err() != nil:
		return 0, net.ErrClosed
	case cut && (w.answers || w.writes <= helloWrites):
		select {
		case <-w.other.closed.Done():
		case <-w.closed.Done():
		}
	case w.answers || w.writes <= helloWrites:
		time.Sleep(delay)
		w.other.arrived <- packet
	case !cut && !lost:
		time.AfterFunc(delay, func() {
			select {
			case w.other.arrived <- packet:
			default:
			}
		})
	}
	return len(p), nil
}

func (w *wire) Read(p []byte) (int, error) {
	for w.unread.Len() == 0 {
		select {
		case packet := <-w.arrived:
			w.from.awaitResume()
			w.unread.Reset(packet)
		case <-w.closed.Done():
			return 0, net.ErrClosed
		case <-w.other.closed.Done():
			if len(w.arrived) == 0 {
				return 0, io.EOF
			}
		}
	}
	return w.unread.Read(p)
}

func (w *wire) Close() error {
	w.close()
	return nil
}
