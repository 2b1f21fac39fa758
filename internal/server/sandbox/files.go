package sandbox

import (
	"cmp"
	"context"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// This file has the calls about a guest's files.

func guestFileOf(f *guest.File) *coppicev1.GuestFile {
	if f == nil {
		return nil
	}
	return &coppicev1.GuestFile{
		Path: f.Path, Kind: f.Kind, Size: f.Size, Mode: f.Mode, Owner: f.Owner, Group: f.Group,
		Modified: timestamppb.New(f.Modified), Target: f.Target, Attributes: f.Attributes,
	}
}

// callOnFile is callGuest for a request about a file. It fills in the request's path and user.
func (h *Host) callOnFile(ctx context.Context, at *coppicev1.GuestPath, r guest.FileRequest) (*guestCall, error) {
	call, err := h.enterGuest(ctx, at.GetSandbox())
	if err != nil {
		return nil, err
	}
	r.Path = at.GetPath()
	r.User = cmp.Or(at.GetUser(), call.session.currentRecord.Load().GetSandbox().GetSettings().GetUser())
	if err := call.send(guest.Request{File: &r}); err != nil {
		call.end()
		return nil, err
	}
	return call, nil
}

// askOnFile is callOnFile for a request that has only a result.
func (h *Host) askOnFile(
	ctx context.Context, at *coppicev1.GuestPath, r guest.FileRequest,
) (*coppicev1.GuestFile, error) {
	call, err := h.callOnFile(ctx, at, r)
	if err != nil {
		return nil, err
	}
	defer call.end()
	outcome, err := call.await(nil)
	return guestFileOf(outcome.File), err
}

func (h service) StatGuestFile(
	ctx context.Context, r *coppicev1.StatGuestFileRequest,
) (*coppicev1.StatGuestFileResponse, error) {
	file, err := h.askOnFile(ctx, r.GetAt(), guest.FileRequest{Op: guest.OpStat})
	return &coppicev1.StatGuestFileResponse{File: file}, err
}

func (h service) MakeGuestDirectory(
	ctx context.Context, r *coppicev1.MakeGuestDirectoryRequest,
) (*coppicev1.MakeGuestDirectoryResponse, error) {
	file, err := h.askOnFile(ctx, r.GetAt(), guest.FileRequest{Op: guest.OpMkdir})
	return &coppicev1.MakeGuestDirectoryResponse{File: file}, err
}

func (h service) MoveGuestFile(
	ctx context.Context, r *coppicev1.MoveGuestFileRequest,
) (*coppicev1.MoveGuestFileResponse, error) {
	file, err := h.askOnFile(ctx, r.GetAt(), guest.FileRequest{Op: guest.OpMove, To: r.GetTo()})
	return &coppicev1.MoveGuestFileResponse{File: file}, err
}

func (h service) RemoveGuestFile(
	ctx context.Context, r *coppicev1.RemoveGuestFileRequest,
) (*coppicev1.RemoveGuestFileResponse, error) {
	_, err := h.askOnFile(ctx, r.GetAt(), guest.FileRequest{Op: guest.OpRemove})
	return &coppicev1.RemoveGuestFileResponse{}, err
}

func (h service) ListGuestFiles(
	ctx context.Context, r *coppicev1.ListGuestFilesRequest,
) (*coppicev1.ListGuestFilesResponse, error) {
	call, err := h.callOnFile(ctx, r.GetAt(), guest.FileRequest{Op: guest.OpList, Depth: r.GetDepth()})
	if err != nil {
		return nil, err
	}
	defer call.end()
	files, err := awaitItems[guest.File](call)
	if err != nil {
		return nil, err
	}
	files, next, err := rpc.Page(files, r, func(f guest.File) string { return string(f.Path) })
	response := &coppicev1.ListGuestFilesResponse{NextCursor: next}
	for _, f := range files {
		response.Files = append(response.Files, guestFileOf(&f))
	}
	return response, err
}

func (h service) ReadGuestFile(
	ctx context.Context, r *coppicev1.ReadGuestFileRequest,
	stream *connect.ServerStream[coppicev1.ReadGuestFileResponse],
) error {
	call, err := h.callOnFile(ctx, r.GetAt(), guest.FileRequest{Op: guest.OpRead, Archive: r.GetArchive()})
	if err != nil {
		return err
	}
	defer call.end()
	_, err = call.await(func(_ guest.Kind, data []byte) error {
		return stream.Send(&coppicev1.ReadGuestFileResponse{Data: data})
	})
	return err
}

func (h service) WriteGuestFile(
	ctx context.Context, stream *connect.ClientStream[coppicev1.WriteGuestFileRequest],
) (*coppicev1.WriteGuestFileResponse, error) {
	if !stream.Receive() {
		return nil, cmp.Or(stream.Err(), errIncompleteStream)
	}
	r := stream.Msg()
	call, err := h.callOnFile(ctx, r.GetAt(), guest.FileRequest{
		Op: guest.OpWrite, Archive: r.GetArchive(),
		AttributePrefix: r.GetAttributePrefix(), Attributes: r.GetAttributes(),
	})
	if err != nil {
		return nil, err
	}
	defer call.end()
	if err := sendInput(call.Conn, stream); err != nil {
		return nil, err
	}
	outcome, err := call.await(nil)
	return &coppicev1.WriteGuestFileResponse{File: guestFileOf(outcome.File)}, err
}

func (h service) WatchGuestFiles(
	ctx context.Context, r *coppicev1.WatchGuestFilesRequest,
	stream *connect.ServerStream[coppicev1.WatchGuestFilesResponse],
) error {
	call, err := h.callOnFile(ctx, r.GetAt(), guest.FileRequest{Op: guest.OpWatch, Recursive: r.GetRecursive()})
	if err != nil {
		return err
	}
	defer call.end()
	call.makePassive()
	_, err = call.await(func(kind guest.Kind, payload []byte) error {
		if kind == guest.KindStarted {
			return stream.Send(&coppicev1.WatchGuestFilesResponse{})
		}
		event, err := decode[guest.Event](payload)
		if err != nil {
			return err
		}
		return stream.Send(&coppicev1.WatchGuestFilesResponse{
			Kind: event.Kind, Path: event.Path, File: guestFileOf(event.File),
		})
	})
	return err
}
