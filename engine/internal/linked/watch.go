package linked

import "sync"

// watches let a listing skip the keys that write-back has changed since the listing was requested.
type watches struct {
	mu     sync.Mutex
	active map[*watch]struct{}
}

type watch struct {
	of   *watches
	keys map[string]bool
}

func (ws *watches) start() *watch {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if ws.active == nil {
		ws.active = map[*watch]struct{}{}
	}
	w := &watch{ws, map[string]bool{}}
	ws.active[w] = struct{}{}
	return w
}

// touch tells every watch of a change to a key, and to the folders above it, which may have come or gone with it. It is
// called inside the edit that records the change.
func (ws *watches) touch(key string) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for w := range ws.active {
		for key := key; key != ""; key = folderOf(key) {
			w.keys[key] = true
		}
	}
}

func (w *watch) saw(key string) bool {
	w.of.mu.Lock()
	defer w.of.mu.Unlock()
	return w.keys[key]
}

func (w *watch) reset() {
	w.of.mu.Lock()
	defer w.of.mu.Unlock()
	clear(w.keys)
}

func (w *watch) stop() {
	w.of.mu.Lock()
	defer w.of.mu.Unlock()
	delete(w.of.active, w)
}
