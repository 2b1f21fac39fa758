package e2b

import (
	"context"
	"io/fs"
	"math"
	"path"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/e2b/internal/envd"
)

// metadataPrefix begins the names of the extended attributes that hold a file's metadata.
const metadataPrefix = "user.e2b."

func (v *visit) at(path string) *coppicev1.GuestPath {
	return &coppicev1.GuestPath{Sandbox: v.grant.Name, Path: []byte(path), User: v.user}
}

// text replaces any bytes that are not UTF-8, which E2B's messages cannot hold.
func text(bytes []byte) string { return strings.ToValidUTF8(string(bytes), "\uFFFD") }

func entryOf(f *coppicev1.GuestFile) *envd.Entry {
	if f == nil {
		return nil
	}
	entry := &envd.Entry{
		Name: path.Base(text(f.GetPath())), Path: text(f.GetPath()), Size: f.GetSize(), Mode: f.GetMode(),
		Owner: f.GetOwner(), Group: f.GetGroup(), ModifiedTime: f.GetModified(), Metadata: map[string]string{},
	}
	mode := fs.FileMode(f.GetMode()).Perm()
	switch f.GetKind() {
	case "directory":
		entry.Type, mode = envd.Entry_FILE_TYPE_DIRECTORY, mode|fs.ModeDir
	case "symlink":
		entry.Type = envd.Entry_FILE_TYPE_SYMLINK
	default:
		entry.Type = envd.Entry_FILE_TYPE_FILE
	}
	if len(f.GetTarget()) > 0 {
		entry.SymlinkTarget, mode = new(text(f.GetTarget())), mode.Perm()|fs.ModeSymlink
	}
	entry.Permissions = mode.String()
	for name, value := range f.GetAttributes() {
		if key, isMetadata := strings.CutPrefix(name, metadataPrefix); isMetadata {
			entry.Metadata[key] = text(value)
		}
	}
	return entry
}

func (v *visit) stat(ctx context.Context, r *envd.PathRequest) (*envd.EntryResponse, error) {
	found, err := v.StatGuestFile(ctx, &coppicev1.StatGuestFileRequest{At: v.at(r.GetPath())})
	return &envd.EntryResponse{Entry: entryOf(found.GetFile())}, err
}

func (v *visit) makeDir(ctx context.Context, r *envd.PathRequest) (*envd.EntryResponse, error) {
	made, err := v.MakeGuestDirectory(ctx, &coppicev1.MakeGuestDirectoryRequest{At: v.at(r.GetPath())})
	return &envd.EntryResponse{Entry: entryOf(made.GetFile())}, err
}

func (v *visit) move(ctx context.Context, r *envd.MoveRequest) (*envd.EntryResponse, error) {
	moved, err := v.MoveGuestFile(ctx,
		&coppicev1.MoveGuestFileRequest{At: v.at(r.GetSource()), To: []byte(r.GetDestination())})
	return &envd.EntryResponse{Entry: entryOf(moved.GetFile())}, err
}

func (v *visit) remove(ctx context.Context, r *envd.PathRequest) (*envd.Empty, error) {
	_, err := v.RemoveGuestFile(ctx, &coppicev1.RemoveGuestFileRequest{At: v.at(r.GetPath())})
	return &envd.Empty{}, err
}

func (v *visit) listDir(ctx context.Context, r *envd.PathRequest) (*envd.EntryList, error) {
	listed, err := v.ListGuestFiles(ctx,
		&coppicev1.ListGuestFilesRequest{At: v.at(r.GetPath()), Depth: int32(min(r.GetDepth(), math.MaxInt32))})
	list := &envd.EntryList{}
	for _, f := range listed.GetFiles() {
		list.Entries = append(list.Entries, entryOf(f))
	}
	return list, err
}
