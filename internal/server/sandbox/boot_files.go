package sandbox

import (
	"cmp"
	"context"
	"io"
	"os"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

// receiveBootFiles creates the machine disk, and writes the stream's kernel and initrd to it, or else the server's. The
// stream's first message must have been received.
func (b *box) receiveBootFiles(ctx context.Context, stream *createStream) error {
	if _, err := b.store.CreateDisk(ctx, &coppicev1.CreateDiskRequest{
		Name:   b.machineDisk(),
		Kind:   string(engine.KindBlock),
		Size:   memoryAt + b.settings().GetMemory(),
		Labels: map[string]string{OwnLabel: b.name},
	}); err != nil {
		return err
	}
	image, err := attach.OpenImage(ctx, b.store, b.machineDisk())
	if err != nil {
		return err
	}
	kernel, initrd := &bootFileWriter{disk: image, start: kernelAt}, &bootFileWriter{disk: image, start: initrdAt}
	err = copyBootFiles(stream, kernel, initrd)
	if err == nil && kernel.size == 0 {
		err = b.h.copyDefaultBootFiles(kernel, initrd)
	}
	closeErr := image.Close()
	if err = cmp.Or(err, closeErr); err != nil {
		return err
	}
	return b.update(func(rec *record.Record) { rec.KernelSize, rec.InitrdSize = kernel.size, initrd.size })
}

// bootFileWriter appends to a kernel or an initrd in a machine disk.
type bootFileWriter struct {
	disk        io.WriterAt
	start, size int64
}

func (w *bootFileWriter) Write(data []byte) (int, error) {
	if w.size+int64(len(data)) > maxBootFile {
		return 0, invalid("a kernel or an initrd must be at most %d MiB", maxBootFile>>20)
	}
	n, err := w.disk.WriteAt(data, w.start+w.size)
	w.size += int64(n)
	return n, err
}

func copyBootFiles(stream *createStream, kernel, initrd io.Writer) error {
	for {
		part := stream.Msg()
		if _, err := kernel.Write(part.GetKernel()); err != nil {
			return err
		}
		if _, err := initrd.Write(part.GetInitrd()); err != nil || part.GetEnd() {
			return err
		}
		if !stream.Receive() {
			return cmp.Or(stream.Err(), errIncompleteStream)
		}
	}
}

// copyDefaultBootFiles writes the server's kernel, and its initrd unless the caller has sent one.
func (h *Host) copyDefaultBootFiles(kernel, initrd *bootFileWriter) error {
	if h.opts.Kernel == "" {
		return invalid("the kernel is empty or was not given, and the server has no --sandbox-kernel")
	}
	if err := kernel.copyFile(h.opts.Kernel); err != nil {
		return err
	}
	if h.opts.Initrd == "" || initrd.size > 0 {
		return nil
	}
	return initrd.copyFile(h.opts.Initrd)
}

func (w *bootFileWriter) copyFile(path string) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return refused("the server cannot read its default kernel or initrd: %w", err)
	}
	_, err = w.Write(content)
	return err
}
