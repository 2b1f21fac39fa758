package control

import (
	"cmp"
	"context"
	"fmt"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/transfer"
)

var errCutShort = fmt.Errorf("%w: an import is a disk, then pieces, then an end", engine.ErrInvalid)

func (s diskService) ImportDisk(
	ctx context.Context, stream *connect.ClientStream[coppicev1.ImportDiskRequest],
) (*coppicev1.ImportDiskResponse, error) {
	if !stream.Receive() || stream.Msg().GetDisk() == nil {
		return nil, cmp.Or(stream.Err(), errCutShort)
	}
	request := stream.Msg().GetDisk()
	opts := createOptions(request)
	opts.FillSize = stream.Msg().GetDataSize()
	shareWith, err := parseShareWith(stream.Msg().GetShareWith())
	if err != nil {
		return nil, err
	}
	var report transfer.Report
	opts.Fill = func(files *engine.Files) (err error) {
		var others []*engine.Files
		for _, ref := range shareWith {
			other, err := caller(ctx).OpenFiles(ctx, ref, engine.OpenOptions{Frozen: true, Holder: "an import"})
			if err == nil { // Otherwise the import only takes more space.
				defer other.Close()
				others = append(others, other)
			}
		}
		report, err = transfer.ToDisk(files, func(put transfer.Sink) error {
			for stream.Receive() && stream.Msg().GetPiece() != nil {
				if err := put(stream.Msg().GetPiece()); err != nil {
					return err
				}
			}
			if stream.Err() != nil || !stream.Msg().GetEnd() {
				return cmp.Or(stream.Err(), errCutShort)
			}
			return nil
		}, others...)
		return err
	}
	disk, err := caller(ctx).Create(ctx, request.GetName(), opts)
	return &coppicev1.ImportDiskResponse{
		Disk: diskMessage(disk), DroppedAcls: report.DroppedACLs, DroppedAclCount: report.DroppedACLCount,
	}, err
}

func parseShareWith(names []string) (refs []engine.Ref, err error) {
	if len(names) > transfer.MaxShareWith {
		return nil, fmt.Errorf("%w: an import shares with at most %d disks", engine.ErrInvalid, transfer.MaxShareWith)
	}
	refs = make([]engine.Ref, len(names))
	for i, name := range names {
		if refs[i], err = engine.ParseRef(name); err != nil {
			return nil, err
		}
	}
	return refs, nil
}

func (s diskService) Export(
	ctx context.Context, r *coppicev1.ExportRequest, stream *connect.ServerStream[coppicev1.ExportResponse],
) error {
	ref, err := engine.ParseRef(r.GetRef())
	if err != nil {
		return err
	}
	files, err := caller(ctx).OpenFiles(ctx, ref, engine.OpenOptions{Frozen: true, Holder: "an export"})
	if err != nil {
		return err
	}
	defer files.Close()
	usage, err := files.Usage()
	if err != nil {
		return err
	}
	start := &coppicev1.ExportResponse_Start{Kind: string(files.Kind()), Used: usage.Used}
	if err := stream.Send(&coppicev1.ExportResponse{Step: &coppicev1.ExportResponse_Start_{Start: start}}); err != nil {
		return err
	}
	return transfer.FromDisk(files)(func(piece *coppicev1.Piece) error {
		return stream.Send(&coppicev1.ExportResponse{Step: &coppicev1.ExportResponse_Piece{Piece: piece}})
	})
}
