package control

import (
	"context"
	"errors"
	"fmt"
	"hash"
	"hash/fnv"
	"syscall"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/project"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
)

// A part of a diff is sent once it has about batchBytes. Each item counts for itemBytes besides its text.
const batchBytes, itemBytes = 256 << 10, 64

func (s diskService) Diff(
	ctx context.Context, r *coppicev1.DiffRequest, stream *connect.ServerStream[coppicev1.DiffResponse],
) error {
	from, errFrom := engine.ParseRef(r.GetFrom())
	to, errTo := engine.ParseRef(r.GetTo())
	filter, errFilter := newDiffFilter(r)
	page, errPage := newDiffPage(r)
	if err := errors.Join(errFrom, errTo, errFilter, errPage); err != nil {
		return err
	}
	d := &diffSender{request: r, stream: stream, filter: filter, page: page, next: &coppicev1.DiffResponse{}}
	opts := engine.DiffOptions{Lines: r.GetStat(), Patch: r.GetPatch(), Named: filter.paths}
	return caller(ctx).Diff(ctx, from, to, opts,
		engine.DiffVisitor{
			Start: d.start, Trees: filter.useTrees, Select: d.selectChange, Change: d.addChange, Range: d.addRange,
			End: d.end,
		})
}

// diffSender answers one request for a diff.
type diffSender struct {
	request     *coppicev1.DiffRequest
	stream      *connect.ServerStream[coppicev1.DiffResponse]
	filter      *diffFilter
	page        *diffPage
	directories tallies

	next *coppicev1.DiffResponse
	size int // about that of next
}

func (d *diffSender) start(kind engine.Kind, oldSize, size int64) error {
	d.next.Kind, d.next.OldSize, d.next.Size = string(kind), oldSize, size
	if kind == engine.KindBlock && (d.filter.isSelective() || d.request.GetByDirectory() > 0) {
		return fmt.Errorf("%w: a block disk has no paths to choose from", engine.ErrInvalid)
	}
	return nil
}

func (d *diffSender) selectChange(c *engine.PathChange) (bool, error) {
	if wanted, err := d.filter.apply(c); !wanted || err != nil {
		return false, err
	}
	if depth := d.request.GetByDirectory(); depth > 0 {
		d.directories.add(directoryOf(c, int(depth)), c)
		return false, nil
	}
	return d.page.admit(string(c.Kind) + " " + c.Path)
}

func (d *diffSender) addChange(c engine.PathChange) error {
	if len(d.next.GetBinaryPatch()) > 0 { // That must stay after the last change of its part.
		if err := d.flush(); err != nil {
			return err
		}
	}
	d.next.Changes = append(d.next.Changes, changeMessage(c))
	if err := d.added(len(c.Path) + len(c.From) + len(c.Patch)); err != nil {
		return err
	}
	if !c.Binary || !d.request.GetPatch() || !d.request.GetBinary() {
		return nil
	}
	return project.WriteBinaryPatch(d, d.filter.older.Node(c.Old), d.filter.newer.Node(c.New))
}

// Write adds to the binary patch of the last change.
func (d *diffSender) Write(p []byte) (int, error) {
	d.next.BinaryPatch = append(d.next.BinaryPatch, p...)
	return len(p), d.added(len(p))
}

func (d *diffSender) addRange(offset, length int64) error {
	if admitted, err := d.page.admit(fmt.Sprint(offset, length)); !admitted {
		return err
	}
	d.next.Ranges = append(d.next.Ranges, &coppicev1.Range{Offset: offset, Length: length})
	return d.added(0)
}

func (d *diffSender) added(bytes int) error {
	d.size += itemBytes + bytes
	d.page.bytes += bytes
	if d.size < batchBytes {
		return nil
	}
	return d.flush()
}

func (d *diffSender) flush() error {
	part := d.next
	d.next, d.size = &coppicev1.DiffResponse{}, 0
	return d.stream.Send(part)
}

func (d *diffSender) end() (err error) {
	if d.next.NextCursor, err = d.page.nextCursor(); err != nil {
		return err
	}
	if err := d.filter.summarize(d.next); err != nil {
		return err
	}
	d.next.Directories = d.directories.messages()
	return d.flush()
}

// diffPage picks one page from a diff's items. A diff has no order that a cursor could name a place in, so its cursor
// is the number of earlier items, with a digest of them.
type diffPage struct {
	limit, limitBytes int
	skip              int
	skipped           uint64 // the digest that those must have

	seen   int // items so far, until the page is full
	digest hash.Hash64
	bytes  int
	more   bool
}

const diffCursor = "%d %x"

var errDiffChanged = fmt.Errorf("%w: the diff has changed since its last page; start again, or compare checkpoints",
	engine.ErrStale)

func newDiffPage(r *coppicev1.DiffRequest) (*diffPage, error) {
	p := &diffPage{limit: int(r.GetLimit()), limitBytes: int(r.GetLimitBytes()), digest: fnv.New64a()}
	position, err := rpc.DecodeCursor(r)
	if position == "" {
		return p, err
	}
	if _, err := fmt.Sscanf(position, diffCursor, &p.skip, &p.skipped); err != nil || p.skip <= 0 {
		return nil, rpc.ErrBadCursor
	}
	return p, nil
}

// admit reports whether the next item is on the page.
func (p *diffPage) admit(item string) (bool, error) {
	if p.limit > 0 && p.seen-p.skip >= p.limit || p.limitBytes > 0 && p.bytes >= p.limitBytes {
		p.more = true
		return false, nil
	}
	_, _ = fmt.Fprintln(p.digest, item)
	p.seen++
	if p.seen == p.skip && p.digest.Sum64() != p.skipped {
		return false, errDiffChanged
	}
	return p.seen > p.skip, nil
}

func (p *diffPage) nextCursor() (string, error) {
	if p.seen < p.skip {
		return "", errDiffChanged
	}
	if !p.more {
		return "", nil
	}
	return rpc.EncodeCursor(fmt.Sprintf(diffCursor, p.seen, p.digest.Sum64())), nil
}

func changeMessage(c engine.PathChange) *coppicev1.Change {
	m := &coppicev1.Change{
		Path: []byte(c.Path), Change: string(c.Kind), From: []byte(c.From), Type: typeName(c.New.Mode),
		Differs: c.Differs,
		OldMode: c.Old.Mode, Mode: c.New.Mode, OldSize: sizeOf(c.Old), Size: sizeOf(c.New),
		Binary: c.Binary, LinesAdded: int32(c.LinesAdded), LinesRemoved: int32(c.LinesRemoved), Patch: c.Patch,
	}
	if c.Kind == engine.Removed {
		m.Type = typeName(c.Old.Mode)
	}
	return m
}

func sizeOf(a engine.Attr) int64 {
	if a.IsDir() {
		return 0
	}
	return a.Size
}

func typeName(mode uint32) string {
	switch mode & syscall.S_IFMT {
	case syscall.S_IFREG:
		return "file"
	case syscall.S_IFDIR:
		return "directory"
	case syscall.S_IFLNK:
		return "symlink"
	}
	return "special"
}
