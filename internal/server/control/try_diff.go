package control

import (
	"context"
	"errors"
	"syscall"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

// This file holds the methods for tries and diffs.

func (s diskService) BeginTry(
	ctx context.Context, r *coppicev1.BeginTryRequest, stream *connect.ServerStream[coppicev1.BeginTryResponse],
) error {
	opts := engine.TryOptions{Command: r.GetCommand(), Machine: machineOf(ctx, r.GetMachine())}
	var try engine.Try
	var ended <-chan engine.Try
	err := whenFree(func() (err error) {
		try, ended, err = caller(ctx).BeginTry(ctx, r.GetDisk(), opts)
		return err
	})
	if err != nil {
		return err
	}
	if err := stream.Send(&coppicev1.BeginTryResponse{Try: tryMessage(&try), Key: try.Key}); err != nil {
		return err
	}
	select {
	case over, ok := <-ended:
		if !ok {
			return connect.NewError(connect.CodeAborted, errors.New("the server is stopping, or the disk was removed"))
		}
		return stream.Send(&coppicev1.BeginTryResponse{Try: tryMessage(&over)})
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s diskService) EndTry(ctx context.Context, r *coppicev1.EndTryRequest) (*coppicev1.EndTryResponse, error) {
	result := engine.TryResult{Outcome: engine.Outcome(r.GetOutcome()), Detail: r.GetDetail(), Good: r.GetGood()}
	try, err := caller(ctx).EndTry(ctx, r.GetDisk(), r.GetId(), result)
	return &coppicev1.EndTryResponse{Try: tryMessage(&try)}, err
}

func tryMessage(t *engine.Try) *coppicev1.Try {
	if t == nil {
		return nil
	}
	return &coppicev1.Try{
		Id:         t.ID,
		Command:    t.Command,
		BeganAt:    optionalTime(t.BeganAt),
		Before:     t.Before.String(),
		Outcome:    string(t.Outcome),
		Detail:     t.Detail,
		EndedAt:    optionalTime(t.EndedAt),
		RolledBack: t.RolledBack,
		After:      t.After.String(),
	}
}

// A part of a diff is sent once it has about batchBytes. Each item counts for itemBytes besides its text.
const batchBytes, itemBytes = 256 << 10, 64

func (s diskService) Diff(
	ctx context.Context, r *coppicev1.DiffRequest, stream *connect.ServerStream[coppicev1.DiffResponse],
) error {
	from, errFrom := engine.ParseRef(r.GetFrom())
	to, errTo := engine.ParseRef(r.GetTo())
	if err := errors.Join(errFrom, errTo); err != nil {
		return err
	}
	next, size := &coppicev1.DiffResponse{}, 0
	added := func(bytes int) (err error) {
		size += itemBytes + bytes
		if size >= batchBytes {
			err = stream.Send(next)
			next, size = &coppicev1.DiffResponse{}, 0
		}
		return err
	}
	err := caller(ctx).Diff(ctx, from, to, engine.DiffOptions{Lines: r.GetStat(), Patch: r.GetPatch()},
		engine.DiffVisitor{
			Start: func(kind engine.Kind, oldSize, size int64) error {
				next.Kind, next.OldSize, next.Size = string(kind), oldSize, size
				return nil
			},
			Change: func(c engine.PathChange) error {
				next.Changes = append(next.Changes, changeMessage(c))
				return added(len(c.Path) + len(c.From) + len(c.Patch))
			},
			Range: func(offset, length int64) error {
				next.Ranges = append(next.Ranges, &coppicev1.Range{Offset: offset, Length: length})
				return added(0)
			},
		})
	if err != nil {
		return err
	}
	return stream.Send(next)
}

func changeMessage(c engine.PathChange) *coppicev1.Change {
	m := &coppicev1.Change{
		Path: []byte(c.Path), Change: string(c.Kind), From: []byte(c.From), Type: typeName(c.New), Differs: c.Differs,
		OldMode: c.Old.Mode, Mode: c.New.Mode, OldSize: sizeOf(c.Old), Size: sizeOf(c.New),
		Binary: c.Binary, LinesAdded: int32(c.LinesAdded), LinesRemoved: int32(c.LinesRemoved), Patch: c.Patch,
	}
	if c.Kind == engine.Removed {
		m.Type = typeName(c.Old)
	}
	return m
}

func sizeOf(a engine.Attr) int64 {
	if a.IsDir() {
		return 0
	}
	return a.Size
}

func typeName(a engine.Attr) string {
	switch a.Type() {
	case syscall.S_IFREG:
		return "file"
	case syscall.S_IFDIR:
		return "directory"
	case syscall.S_IFLNK:
		return "symlink"
	}
	return "special"
}
