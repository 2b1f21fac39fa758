package control

import (
	"cmp"
	"context"
	"crypto/md5"
	"encoding/hex"
	"fmt"
	"io"
	"math"
	"path"
	"strconv"
	"strings"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
)

type fileService struct{}

// readFrozen freezes the state that refText names, and calls read with what a path leads to in it.
func readFrozen(ctx context.Context, refText string, raw []byte, read func(*engine.Files, target) error) error {
	ref, errRef := engine.ParseRef(refText)
	name, errName := cleanPath(raw)
	if err := cmp.Or(errRef, errName); err != nil {
		return err
	}
	// A frozen copy of a linked disk never refreshes, so look the path up on the live disk first.
	if live, err := caller(ctx).OpenObjects(ctx, ref); err == nil {
		_, _ = live.Describe(engine.ObjectRef{Key: name})
		_, _ = live.List(engine.ListOptions{Prefix: strings.TrimPrefix(name+"/", "/"), Delimiter: "/", Limit: 1})
	}
	files, err := openFrozen(ctx, caller(ctx), ref)
	if err != nil {
		return err
	}
	defer files.Close()
	found, err := resolve(ctx, ref, files, name)
	if err == nil && found.Ino == 0 {
		err = engine.ErrNotFound
	}
	if err == nil {
		err = read(files, found)
	}
	return pathError(name, err)
}

func (fileService) ReadFile(
	ctx context.Context, r *coppicev1.ReadFileRequest, stream *connect.ServerStream[coppicev1.ReadFileResponse],
) error {
	if r.GetOffset() < 0 || r.GetLength() < 0 {
		return fmt.Errorf("%w: the offset and the length must not be negative", engine.ErrInvalid)
	}
	return readFrozen(ctx, r.GetRef(), r.GetPath(), func(files *engine.Files, file target) error {
		f, err := files.Open(file.Ino, false)
		if err != nil {
			return err
		}
		left := max(0, min(file.Size-r.GetOffset(), cmp.Or(r.GetLength(), file.Size)))
		if left == 0 && file.Size > 0 {
			return stream.Send(&coppicev1.ReadFileResponse{Size: file.Size})
		}
		buffer := make([]byte, min(left, batchBytes))
		for offset := r.GetOffset(); left > 0 && err == nil; offset, left = offset+batchBytes, left-batchBytes {
			part := buffer[:min(left, batchBytes)]
			_, err = f.ReadAt(part, offset)
			if err == nil {
				err = stream.Send(&coppicev1.ReadFileResponse{Data: part, Size: file.Size})
			}
		}
		return err
	})
}

func (fileService) ListFiles(
	ctx context.Context, r *coppicev1.ListFilesRequest, stream *connect.ServerStream[coppicev1.ListFilesResponse],
) error {
	const perResponse = 512
	position, err := rpc.DecodeCursor(r)
	after, errCookie := strconv.ParseUint(cmp.Or(position, "0"), 10, 64)
	if err != nil || errCookie != nil {
		return cmp.Or(err, rpc.ErrBadCursor)
	}
	return readFrozen(ctx, r.GetRef(), r.GetPath(), func(files *engine.Files, dir target) error {
		for left := int(cmp.Or(r.GetLimit(), math.MaxInt32)); left > 0; {
			wanted := min(left, perResponse)
			entries, err := files.ReadDir(dir.Ino, engine.Cookie(after), wanted+1)
			if len(entries) == 0 {
				return err
			}
			response := &coppicev1.ListFilesResponse{}
			for _, e := range entries[:min(len(entries), wanted)] {
				attr, err := files.Stat(e.Ino)
				after, left = uint64(e.Cookie), left-1
				if err != nil {
					return err
				}
				response.Files = append(response.Files, &coppicev1.ListFilesResponse_File{
					Name: []byte(e.Name), Mode: attr.Mode, Size: sizeOf(attr), Modified: timestamppb.New(attr.Modified),
				})
			}
			if left == 0 && len(entries) > wanted {
				response.NextCursor = rpc.EncodeCursor(strconv.FormatUint(after, 10))
			}
			if err := stream.Send(response); err != nil {
				return err
			}
		}
		return nil
	})
}

var errIncompleteWrite = fmt.Errorf("%w: a write's first message must name its file, and its last must set end",
	engine.ErrInvalid)

// writeBody is the data of a stream whose first message has been received.
type writeBody struct {
	stream *connect.ClientStream[coppicev1.WriteFileRequest]
	unread []byte
}

func (b *writeBody) Read(p []byte) (int, error) {
	for len(b.unread) == 0 {
		if b.stream.Msg().GetEnd() {
			return 0, io.EOF
		}
		if !b.stream.Receive() {
			return 0, cmp.Or(b.stream.Err(), errIncompleteWrite)
		}
		b.unread = b.stream.Msg().GetData()
	}
	n := copy(p, b.unread)
	b.unread = b.unread[n:]
	return n, nil
}

// objectsAt returns a disk's objects, and the key that a path leads to. It follows the path's last name only if asked
// to.
func objectsAt(ctx context.Context, disk string, raw []byte, followLast bool) (*engine.Objects, string, error) {
	ref, errRef := engine.ParseRef(disk)
	name, errName := cleanPath(raw)
	if err := cmp.Or(errRef, errName); err != nil {
		return nil, "", err
	}
	objects, err := caller(ctx).OpenObjects(ctx, ref)
	if err != nil {
		return nil, "", err
	}
	key, err := keyOf(ctx, ref, name, followLast)
	if first, _, _ := strings.Cut(key, "/"); err == nil && first == engine.DotDir {
		err = engine.ErrReadOnly
	}
	if err == nil && key == "" {
		err = engine.ErrIsDir
	}
	return objects, key, pathError(name, err)
}

func keyOf(ctx context.Context, ref engine.Ref, name string, followLast bool) (string, error) {
	files, err := openFrozen(ctx, caller(ctx), ref)
	if err != nil {
		return "", err
	}
	defer files.Close()
	last := ""
	if !followLast {
		name, last = path.Split(name)
	}
	found, err := resolve(ctx, ref, files, name)
	return path.Join(found.path, last), err
}

func (fileService) WriteFile(
	ctx context.Context, stream *connect.ClientStream[coppicev1.WriteFileRequest],
) (*coppicev1.WriteFileResponse, error) {
	if !stream.Receive() {
		return nil, cmp.Or(stream.Err(), errIncompleteWrite)
	}
	first, size := stream.Msg(), int64(-1)
	objects, name, err := objectsAt(ctx, first.GetDisk(), first.GetPath(), true)
	if err != nil {
		return nil, err
	}
	if strings.HasSuffix(string(first.GetPath()), "/") {
		return nil, pathError(name+"/", engine.ErrIsDir)
	}
	if err := objects.CheckPut(engine.NewObject{Key: name}); err != nil {
		return nil, pathError(name, err)
	}
	if first.GetEnd() {
		size = int64(len(first.GetData()))
	} else if first.GetSize() > 0 {
		size = first.GetSize()
	}
	digest := md5.New() // The MD5 becomes the object's ETag.
	content, err := objects.Stage(&writeBody{stream, first.GetData()}, size, digest)
	if err != nil {
		return nil, err
	}
	defer content.Close()
	done, err := admitFileChange(ctx, name)
	if err != nil {
		return nil, err
	}
	defer done()
	stored, err := objects.Put(engine.NewObject{
		Key: name, Sums: engine.Sums{ETag: hex.EncodeToString(digest.Sum(nil))}, KeepLinks: true,
	}, content)
	return &coppicev1.WriteFileResponse{Size: stored.Size}, pathError(name, err)
}

func (fileService) RemoveFile(
	ctx context.Context, r *coppicev1.RemoveFileRequest,
) (*coppicev1.RemoveFileResponse, error) {
	objects, name, err := objectsAt(ctx, r.GetDisk(), r.GetPath(), false)
	if err != nil {
		return nil, err
	}
	done, err := admitFileChange(ctx, name)
	if err != nil {
		return nil, err
	}
	defer done()
	return &coppicev1.RemoveFileResponse{}, pathError(name, objects.Unlink(name))
}
