package control

import (
	"cmp"
	"context"
	"crypto/md5"
	"encoding/hex"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"syscall"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

type fileService struct{}

// cleanPath returns a path relative to the disk's root. It ignores leading and repeated slashes, and refuses "..".
func cleanPath(raw []byte) (string, error) {
	if slices.Contains(strings.Split(string(raw), "/"), "..") {
		return "", fmt.Errorf("%w: the path %.200q has '..' in it", engine.ErrInvalid, raw)
	}
	return path.Clean("/" + string(raw))[1:], nil
}

func pathError(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%.200q: %w", cmp.Or(name, "/"), err)
}

// readFrozen freezes the state that refText names, and calls read with the file or directory at a path in it.
func readFrozen(ctx context.Context, refText string, raw []byte, read func(*engine.Files, engine.Attr) error) error {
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
	files, err := caller(ctx).OpenFiles(ctx, ref, engine.OpenOptions{Frozen: true, Holder: "a read through the API"})
	if err != nil {
		return err
	}
	defer files.Close()
	attr, err := files.Resolve(name)
	if err == nil && attr.Type() == syscall.S_IFLNK {
		target, _ := files.Readlink(attr.Ino) // The target only adds detail to the error.
		err = fmt.Errorf("%w: it is a symbolic link, to %.200q", engine.ErrInvalid, target)
	} else if err == nil {
		err = read(files, attr)
	}
	return pathError(name, err)
}

func (fileService) ReadFile(
	ctx context.Context, r *coppicev1.ReadFileRequest, stream *connect.ServerStream[coppicev1.ReadFileResponse],
) error {
	return readFrozen(ctx, r.GetRef(), r.GetPath(), func(files *engine.Files, attr engine.Attr) error {
		f, err := files.Open(attr.Ino, false)
		if err != nil {
			return err
		}
		buffer := make([]byte, min(attr.Size, batchBytes))
		for offset := int64(0); offset < attr.Size && err == nil; offset += batchBytes {
			part := buffer[:min(attr.Size-offset, batchBytes)]
			_, err = f.ReadAt(part, offset)
			if err == nil {
				err = stream.Send(&coppicev1.ReadFileResponse{Data: part})
			}
		}
		return err
	})
}

func (fileService) ListFiles(
	ctx context.Context, r *coppicev1.ListFilesRequest, stream *connect.ServerStream[coppicev1.ListFilesResponse],
) error {
	const perResponse = 512
	return readFrozen(ctx, r.GetRef(), r.GetPath(), func(files *engine.Files, dir engine.Attr) error {
		for after := engine.Cookie(0); ; {
			entries, err := files.ReadDir(dir.Ino, after, perResponse)
			if len(entries) == 0 {
				return err
			}
			response := &coppicev1.ListFilesResponse{}
			for _, e := range entries {
				attr, err := files.Stat(e.Ino)
				after = e.Cookie
				if err != nil {
					return err
				}
				response.Files = append(response.Files, &coppicev1.ListFilesResponse_File{
					Name: []byte(e.Name), Mode: attr.Mode, Size: sizeOf(attr), Modified: timestamppb.New(attr.Modified),
				})
			}
			if err := stream.Send(response); err != nil {
				return err
			}
		}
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

func objectsAt(ctx context.Context, disk string, raw []byte) (*engine.Objects, string, error) {
	ref, errRef := engine.ParseRef(disk)
	name, errName := cleanPath(raw)
	if err := cmp.Or(errRef, errName); err != nil {
		return nil, "", err
	}
	if name == "" {
		return nil, "", pathError(name, engine.ErrIsDir)
	}
	if first, _, _ := strings.Cut(name, "/"); first == engine.DotDir {
		return nil, "", pathError(name, engine.ErrReadOnly)
	}
	objects, err := caller(ctx).OpenObjects(ctx, ref)
	return objects, name, err
}

func (fileService) WriteFile(
	ctx context.Context, stream *connect.ClientStream[coppicev1.WriteFileRequest],
) (*coppicev1.WriteFileResponse, error) {
	if !stream.Receive() {
		return nil, cmp.Or(stream.Err(), errIncompleteWrite)
	}
	first, size := stream.Msg(), int64(-1)
	objects, name, err := objectsAt(ctx, first.GetDisk(), first.GetPath())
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
	stored, err := objects.Put(engine.NewObject{
		Key: name, Sums: engine.Sums{ETag: hex.EncodeToString(digest.Sum(nil))},
	}, content)
	return &coppicev1.WriteFileResponse{Size: stored.Size}, pathError(name, err)
}

func (fileService) RemoveFile(
	ctx context.Context, r *coppicev1.RemoveFileRequest,
) (*coppicev1.RemoveFileResponse, error) {
	objects, name, err := objectsAt(ctx, r.GetDisk(), r.GetPath())
	if err != nil {
		return nil, err
	}
	return &coppicev1.RemoveFileResponse{}, pathError(name, objects.Unlink(name))
}
