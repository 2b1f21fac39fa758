package linked

import (
	"iter"
	"sync"
	"time"

	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// burstWindow is how close together misses must come to count as one program's walk through the files.
const burstWindow = 2 * time.Second

// accessPattern distinguishes a program that goes through many files from one that wants only a few.
type accessPattern struct {
	mu      sync.Mutex
	last    time.Time
	ino     filesys.Ino
	n       int
	walking time.Time
}

// count notes a miss, and returns how many have come close together.
func (p *accessPattern) count() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.forgetOldMisses()
	p.n++
	return p.n
}

// forgetOldMisses starts the count afresh if the last miss was not recent. It needs mu.
func (p *accessPattern) forgetOldMisses() {
	if time.Since(p.last) > burstWindow {
		p.n = 0
	}
	p.last = time.Now()
}

// walk notes that a directory has been read.
func (p *accessPattern) walk() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.walking = time.Now()
}

// near notes a miss, and reports whether the inode's neighbours are likely to be wanted too. Consecutive misses of one
// inode count once, since each read of a file misses until its download has been written to the cache.
func (p *accessPattern) near(ino filesys.Ino) bool {
	const few = 8
	p.mu.Lock()
	defer p.mu.Unlock()
	p.forgetOldMisses()
	last := p.ino
	if ino != last || p.n == 0 {
		p.n++
	}
	p.ino = ino
	return time.Since(p.walking) < burstWindow || p.n > few && max(ino, last)-min(ino, last) <= 4*neighbourhood
}

// around yields the inode numbers on both sides of ino, nearest first.
func around(ino filesys.Ino) iter.Seq[filesys.Ino] {
	return func(yield func(filesys.Ino) bool) {
		for i := filesys.Ino(1); i <= neighbourhood; i++ {
			if ino > i && !yield(ino-i) || !yield(ino+i) {
				return
			}
		}
	}
}
