package main

import (
	"context"
	"io"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

const (
	// These bound what is kept of one command's output.
	keptBytes, keptChunks = 1 << 20, 4096
	chunkBytes            = 64 << 10
)

// outputLog holds the end of a command's output. A follower misses nothing, since the command waits for it.
type outputLog struct {
	mu         sync.Mutex
	changed    sync.Cond
	chunks     []chunk
	start, end int64 // the offsets of the first byte that is kept, and past the last
	followers  map[*follower]struct{}
	closed     bool
}

type chunk struct {
	kind guest.Kind
	data []byte
}

// follower is a position in a log, from which nothing is dropped.
type follower struct {
	log    *outputLog
	offset int64
}

func newOutputLog() *outputLog {
	l := &outputLog{followers: map[*follower]struct{}{}}
	l.changed.L = &l.mu
	return l
}

// add copies data to the log. It waits while a follower is too far behind.
func (l *outputLog) add(kind guest.Kind, data []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if n := len(l.chunks); n > 0 && l.chunks[n-1].kind == kind && len(l.chunks[n-1].data)+len(data) <= chunkBytes {
		l.chunks[n-1].data = append(l.chunks[n-1].data, data...)
	} else {
		l.chunks = append(l.chunks, chunk{kind, slices.Clone(data)})
	}
	l.end += int64(len(data))
	l.changed.Broadcast()
	for l.end-l.start-int64(len(l.chunks[0].data)) >= keptBytes || len(l.chunks) > keptChunks {
		next := l.start + int64(len(l.chunks[0].data))
		if l.isFollowedBefore(next) {
			l.changed.Wait()
		} else {
			l.chunks[0] = chunk{}
			l.chunks, l.start = l.chunks[1:], next
		}
	}
}

func (l *outputLog) isFollowedBefore(offset int64) bool {
	for f := range l.followers {
		if f.offset < offset {
			return true
		}
	}
	return false
}

// change makes a change that someone may be waiting for.
func (l *outputLog) change(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	l.changed.Broadcast()
}

func (l *outputLog) close() { l.change(func() { l.closed = true }) }

func (l *outputLog) size() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.end - l.start
}

// follow starts at an offset, or at the end if that is negative. It also returns how many bytes from there on have
// been dropped. The caller must stop the follower.
func (l *outputLog) follow(offset int64) (f *follower, skipped int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if offset < 0 || offset > l.end {
		offset = l.end
	}
	f = &follower{l, max(offset, l.start)}
	l.followers[f] = struct{}{}
	return f, f.offset - offset
}

func (f *follower) stop() { f.log.change(func() { delete(f.log.followers, f) }) }

// next waits for more output. It returns io.EOF once the log is closed and has no more.
func (f *follower) next(ctx context.Context) (chunk, error) {
	l := f.log
	defer context.AfterFunc(ctx, func() { l.change(func() {}) })()
	l.mu.Lock()
	defer l.mu.Unlock()
	for f.offset == l.end && !l.closed && ctx.Err() == nil {
		l.changed.Wait()
	}
	if ctx.Err() != nil {
		return chunk{}, ctx.Err()
	}
	end := l.start
	for _, c := range l.chunks {
		end += int64(len(c.data))
		if unread := int(end - f.offset); unread > 0 {
			f.offset = end
			l.changed.Broadcast()
			return chunk{c.kind, c.data[len(c.data)-unread:]}, nil
		}
	}
	return chunk{}, io.EOF
}

// collect adds what is read from a pipe or a terminal to the log. Finish returns once everything that was written
// before it has been added. The rest is dropped, so a process that the command leaves in the background neither holds
// the caller up nor gets SIGPIPE.
func (l *outputLog) collect(kind guest.Kind, source *os.File) (finish func()) {
	added := make(chan struct{})
	go func() {
		defer source.Close()
		buffer := make([]byte, chunkBytes/2)
		for {
			n, err := source.Read(buffer) // The deadline that finish sets ends this loop.
			if err != nil {
				break
			}
			l.add(kind, buffer[:n])
		}
		_ = source.SetReadDeadline(time.Time{})
		l.addPending(kind, source, buffer)
		close(added)
		_, _ = io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{source}, buffer)
	}()
	return func() {
		_ = source.SetReadDeadline(time.Now())
		<-added
	}
}

// addPending adds what can be read without waiting, up to the size of the largest pipe.
func (l *outputLog) addPending(kind guest.Kind, source *os.File, buffer []byte) {
	const largestPipe = 1 << 20
	_ = withDescriptor(source, func(fd int) error {
		for left := largestPipe; left > 0; {
			n, err := unix.Read(fd, buffer)
			if n <= 0 {
				return err // Each failure means that there is no more.
			}
			l.add(kind, buffer[:n])
			left -= n
		}
		return nil
	})
}

// withDescriptor is like calling use(f.Fd()), but leaves the file able to have deadlines.
func withDescriptor(f *os.File, use func(fd int) error) error {
	raw, err := f.SyscallConn()
	if err != nil {
		return err
	}
	if controlErr := raw.Control(func(fd uintptr) { err = use(int(fd)) }); controlErr != nil {
		return controlErr
	}
	return err
}
