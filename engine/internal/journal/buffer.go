package journal

const bufferSize = 256 << 10 // appended bytes gathered into one write

// buffer is the appended bytes that the host does not have yet. Journal.mu guards it.
type buffer struct {
	buf      []byte // the bytes from bufStart to the tail
	bufStart int64
	// While behind is set, another goroutine is writing the spare, which holds the bytes just before bufStart. It takes
	// no lock.
	spare  []byte
	behind chan error
}

func (b *buffer) writeOffset() int64 { return b.bufStart + int64(len(b.buf)) }

// writeOut returns once the host has everything, or the journal has failed.
func (j *Journal) writeOut() {
	j.awaitBehind()
	if len(j.buf) == 0 || j.failure != nil {
		return
	}
	if err := j.store(j.buf, j.bufStart, keepCached); err != nil {
		j.fail(err)
		return
	}
	j.buf, j.bufStart = j.buf[:0], j.writeOffset()
}

// writeBehind lets appends go on while the host takes the buffer, which can be half of a writer's time.
// A failure comes to light before anything later is written, and so before any sync.
func (j *Journal) writeBehind(how caching) {
	j.awaitBehind()
	if j.failure != nil {
		return
	}
	full, fileOffset, done := j.buf, j.bufStart, make(chan error, 1)
	j.buffer = buffer{buf: j.spare[:0], bufStart: j.writeOffset(), spare: full, behind: done}
	go func() { done <- j.store(full, fileOffset, how) }()
}

func (j *Journal) awaitBehind() {
	if j.behind == nil {
		return
	}
	if err := <-j.behind; err != nil {
		j.fail(err)
	}
	j.behind = nil
}

func (j *Journal) store(p []byte, fileOffset int64, how caching) error {
	err := j.files.writeAt(p, fileOffset, how)
	if err == nil {
		j.written.Store(fileOffset + int64(len(p)))
	}
	return err
}
