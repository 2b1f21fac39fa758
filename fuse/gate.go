package fuse

import "sync"

// gate lets a mount's readers be paused between requests. Its zero value is open.
type gate struct {
	mu     sync.Mutex
	inside int           // readers that are waiting for a request, or answering one
	shut   chan struct{} // set while the gate is shut, and closed when it opens or ends
	ended  bool
}

// enter waits while the gate is shut, and returns false if it has ended. Either way the caller must call leave.
func (g *gate) enter() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.shut != nil {
		shut := g.shut
		g.mu.Unlock()
		<-shut
		g.mu.Lock()
	}
	g.inside++
	return !g.ended
}

func (g *gate) leave() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.inside--
}

func (g *gate) isEmpty() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.inside == 0
}

func (g *gate) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.shut == nil && !g.ended {
		g.shut = make(chan struct{})
	}
}

func (g *gate) open() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.shut != nil {
		close(g.shut)
		g.shut = nil
	}
}

// end turns every reader away from now on.
func (g *gate) end() {
	g.mu.Lock()
	g.ended = true
	g.mu.Unlock()
	g.open()
}
