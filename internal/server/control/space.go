package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
)

func (diskService) MeasureSpace(
	ctx context.Context, r *coppicev1.MeasureSpaceRequest,
) (*coppicev1.MeasureSpaceResponse, error) {
	if _, err := rpc.DecodeCursor(r); err != nil {
		return nil, err
	}
	if timeout := r.GetTimeout().AsDuration(); timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	response := &coppicev1.MeasureSpaceResponse{}
	selectPage := func(all []engine.Space) (page []engine.Space) {
		page, response.NextCursor, _ = rpc.Page(all, r, func(s engine.Space) string { // The request has been checked.
			return fmt.Sprintf("%s %s %020d", s.Ref.Disk, s.Ref.Checkpoint, s.ID)
		})
		return page
	}
	spaces, err := caller(ctx).Space(ctx, engine.SpaceOptions{Disk: r.GetDisk(), Select: selectPage})
	response.Entries = messages(spaces, func(s engine.Space) *coppicev1.MeasureSpaceResponse_Entry {
		return &coppicev1.MeasureSpaceResponse_Entry{
			Ref: s.Ref.String(), ExclusiveBytes: s.Exclusive, Partial: s.Partial, Deleted: s.Deleted,
		}
	})
	return response, err
}

// withLargest adds to a quota's error what the caller could remove to free the most.
func withLargest(ctx context.Context, err error) error {
	const limit, most = time.Second, 3
	if !errors.Is(err, engine.ErrQuota) {
		return err
	}
	spaces, _ := caller(ctx).Space(ctx, engine.SpaceOptions{Stale: true, Limit: limit}) // The error will do alone.
	slices.SortStableFunc(spaces, func(a, b engine.Space) int { return cmp.Compare(b.Exclusive, a.Exclusive) })
	var largest []string
	for _, s := range spaces {
		if s.Exclusive > 0 && !s.Deleted && len(largest) < most {
			largest = append(largest, fmt.Sprintf("%s (%s)", s.Ref, humanize.IBytes(uint64(s.Exclusive))))
		}
	}
	if len(largest) == 0 {
		return err
	}
	return fmt.Errorf("%w; removing these would free the most: %s", err, strings.Join(largest, ", "))
}
