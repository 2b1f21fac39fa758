package journal

// bufferSize is how many appended bytes are gathered into one write.
const bufferSize = 256 << 10

// buffer holds the appended bytes that are not yet written to the files. Journal.mu guards it.
type buffer struct {
	buf      []byte // the bytes from bufStart to the tail
	bufStart int64
	// While backgroundWrite is set, another goroutine is writing spare, which holds the bytes just before bufStart.
	// That goroutine takes no lock, and sends its result on the channel.
	spare           []byte
	backgroundWrite chan error
}

func (b *buffer) writeOffset() int64 { return b.bufStart + int64(len(b.buf)) }

// flushBuffer returns once every appended byte is written to the files, or the journal has failed.
func (j *Journal) flushBuffer() {
	j.awaitBackgroundWrite()
	if len(j.buf) == 0 || j.failure != nil {
		return
	}
	if err := j.writeFiles(j.buf, j.bufStart, keepCached); err != nil {
		j.fail(err)
		return
	}
	j.buf, j.bufStart = j.buf[:0], j.writeOffset()
}

// writeInBackground writes the buffer on another goroutine, so that appends can go on. The write can take half of a
// writer's time. A failure is noticed before anything later is written, and so before any sync.
func (j *Journal) writeInBackground(policy cachePolicy) {
	j.awaitBackgroundWrite()
	if j.failure != nil {
		return
	}
	full, fileOffset, done := j.buf, j.bufStart, make(chan error, 1)
	j.buffer = buffer{buf: j.spare[:0], bufStart: j.writeOffset(), spare: full, backgroundWrite: done}
	go func() { done <- j.writeFiles(full, fileOffset, policy) }()
}

func (j *Journal) awaitBackgroundWrite() {
	if j.backgroundWrite == nil {
		return
	}
	if err := <-j.backgroundWrite; err != nil {
		j.fail(err)
	}
	j.backgroundWrite = nil
}

func (j *Journal) writeFiles(p []byte, fileOffset int64, policy cachePolicy) error {
	err := j.files.writeAt(p, fileOffset, policy)
	if err == nil {
		j.written.Store(fileOffset + int64(len(p)))
	}
	return err
}
