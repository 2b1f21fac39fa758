package attach

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

// Image is an attachment with no device, for a process that reads and writes a block disk itself. It needs no root, and
// outlasts the server as a device does, but fails at once if the quota or the journal is full. It is safe for
// concurrent use.
type Image struct {
	session *remote.Device
	file    vfs.File
}

// OpenImage returns a disk's one writer, or a reader of a checkpoint. Only the opening is bound by ctx.
func OpenImage(ctx context.Context, c *client.Client, ref string) (*Image, error) {
	parsed, err := vfs.ParseRef(ref)
	if err != nil {
		return nil, err
	}
	host, _ := os.Hostname() // The name only helps people to find the holder.
	opts := remote.Options{
		Ref:      parsed,
		Holder:   fmt.Sprintf("process %d on %s", os.Getpid(), host),
		Patience: DefaultPatience,
		Server:   c.Server(),

		FailWhenFull: true,
	}
	m := &Image{}
	if m.session, err = remote.OpenDevice(ctx, c.DialMount, opts, noCache{}); err != nil {
		return nil, err
	}
	attr, err := m.session.Lookup(vfs.Root, vfs.ImageName)
	if err == nil {
		m.file, err = m.session.Open(attr.Ino, !m.session.ReadOnly())
	}
	if err != nil {
		return nil, cmp.Or(err, m.session.Close())
	}
	if !m.session.ReadOnly() {
		// An Image has no cache to write back.
		go m.session.ServePauses(func() (func(), error) { return func() {}, nil })
	}
	return m, nil
}

type noCache struct{}

func (noCache) InvalidateName(vfs.Ino, string) {}
func (noCache) InvalidateInode(vfs.Ino)        {}

// ReadAt implements io.ReaderAt.
func (m *Image) ReadAt(p []byte, offset int64) (int, error) { return m.file.ReadAt(p, offset) }

// WriteAt implements io.WriterAt.
func (m *Image) WriteAt(p []byte, offset int64) (n int, err error) {
	for part := range slices.Chunk(p, wire.MaxPayload) {
		if err := m.file.Write(part, offset+int64(n), vfs.WriteOptions{}); err != nil {
			return n, err
		}
		n += len(part)
	}
	return n, nil
}

// Sync returns once every write so far is durable.
func (m *Image) Sync() error { return m.file.Sync() }

// Punch makes a range a hole, which reads as zeros.
func (m *Image) Punch(offset, n int64) error { return m.file.Punch(offset, n) }

// SeekData returns the offset of the first data at or after offset, or vfs.ErrNoData if there is none.
func (m *Image) SeekData(offset int64) (int64, error) { return m.file.SeekData(offset) }

// Close returns nil only if every write is durable.
func (m *Image) Close() error { return cmp.Or(m.file.Close(), m.session.Close()) }
