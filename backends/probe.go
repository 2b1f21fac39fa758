package backends

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/coppicefs/coppice/internal/bucketspec"
)

// Text returns a string as a body for Put.
func Text(s string) *io.SectionReader {
	return io.NewSectionReader(strings.NewReader(s), 0, int64(len(s)))
}

// Probe proves that a bucket can be listed, written, read and deleted from, and that it honours
// conditions. A store that ignores them would let two owners overwrite each other.
func Probe(ctx context.Context, b Bucket) (err error) {
	if _, err := b.List(ctx, bucketspec.ProbePrefix, "", 1); err != nil {
		return fmt.Errorf("the bucket cannot be listed: %w", err)
	}
	key := bucketspec.NewProbeKey()
	first, err := b.Put(ctx, key, Text("first"), Condition{Absent: true})
	if errors.Is(err, ErrUnsupported) {
		return fmt.Errorf("the store has no conditional writes, so it cannot keep a second owner out: %w", err)
	}
	if err != nil {
		return fmt.Errorf("the bucket cannot be written: %w", err)
	}
	defer func() {
		if failure := b.Delete(ctx, key); failure != nil && err == nil {
			err = fmt.Errorf("the bucket cannot be deleted from: %w", failure)
		}
	}()
	const last = "second"
	if _, err := b.Put(ctx, key, Text(last), Condition{Version: first}); err != nil {
		return fmt.Errorf("the bucket cannot replace an object conditionally: %w", err)
	}
	for _, broken := range []Condition{{Absent: true}, {Version: first}} {
		if _, err := b.Put(ctx, key, Text("wrong"), broken); err == nil {
			return errors.New("the bucket ignores conditions on writes, so it cannot keep a second owner out; " +
				"use a store that honours them, and for GCS a gs:// URL")
		} else if !errors.Is(err, ErrCondition) {
			return fmt.Errorf("the bucket cannot be written conditionally: %w", err)
		}
	}
	got := make([]byte, len(last))
	if _, err := b.Get(ctx, key, 0, got); err != nil {
		return fmt.Errorf("the bucket cannot be read: %w", err)
	}
	if string(got) != last {
		return errors.New("the bucket does not return what was last written to it")
	}
	return nil
}
