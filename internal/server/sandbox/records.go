package sandbox

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protojson"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

// Records are in a tenant of their own, so they are replicated and restored with the disks, and no other tenant's token
// reaches them.
const (
	recordsTenant, recordsDisk = "coppice-sandboxes", "records"
	recordSuffix               = ".json"
	recordVersion              = 1
)

type records struct {
	*client.Client
	defaultTenant *client.Client // a client in the default tenant, which always exists
}

func (k key) path() string { return k.tenant + "/" + k.name + recordSuffix }

// load returns a sandbox's record, or nil if it has none.
func (r *records) load(ctx context.Context, k key) (*record.Record, error) {
	text, err := r.read(ctx, k.path())
	if text == nil {
		return nil, err
	}
	rec := &record.Record{}
	if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(text, rec); err != nil {
		return nil, failure(connect.CodeDataLoss, "the record of sandbox %q is damaged: %w", k.name, err)
	}
	if rec.GetVersion() != recordVersion {
		return nil, refused("the record of sandbox %q has format %d, and this release reads %d",
			k.name, rec.GetVersion(), recordVersion)
	}
	return rec, nil
}

func (r *records) save(ctx context.Context, k key, rec *record.Record) error {
	text, err := protojson.Marshal(rec)
	if err == nil {
		err = r.write(ctx, k.path(), text)
	}
	if err != nil {
		return fmt.Errorf("record the sandbox's state: %w", err)
	}
	return nil
}

func (r *records) remove(ctx context.Context, k key) error { return r.removeFile(ctx, k.path()) }

func (r *records) removeFile(ctx context.Context, path string) error {
	_, err := r.RemoveFile(ctx, &coppicev1.RemoveFileRequest{Disk: recordsDisk, Path: []byte(path)})
	return ignoreCode(connect.CodeNotFound, err)
}

// names lists a tenant's sandboxes and templates.
func (r *records) names(ctx context.Context, tenant string) (names []string, err error) {
	files, err := r.list(ctx, tenant)
	for _, file := range files {
		if name, isRecord := strings.CutSuffix(file, recordSuffix); isRecord {
			names = append(names, name)
		}
	}
	return names, err
}

// tenants lists the tenants that have had records. The other names at the top have dots, which no tenant's has.
func (r *records) tenants(ctx context.Context) ([]string, error) {
	files, err := r.list(ctx, "")
	return slices.DeleteFunc(files, func(name string) bool { return strings.Contains(name, ".") }), err
}

func (r *records) list(ctx context.Context, dir string) (names []string, err error) {
	files, err := r.listFiles(ctx, dir)
	for _, f := range files {
		names = append(names, string(f.GetName()))
	}
	return names, err
}

func (r *records) listFiles(ctx context.Context, dir string) (files []*coppicev1.ListFilesResponse_File, err error) {
	stream, err := r.ListFiles(ctx, &coppicev1.ListFilesRequest{Ref: recordsDisk, Path: []byte(dir)})
	if err != nil {
		return nil, err
	}
	defer func() { _ = stream.Close() }()
	for stream.Receive() {
		files = append(files, stream.Msg().GetFiles()...)
	}
	return files, ignoreCode(connect.CodeNotFound, stream.Err())
}

// read returns nil if there is no such file.
func (r *records) read(ctx context.Context, path string) ([]byte, error) {
	stream, err := r.ReadFile(ctx, &coppicev1.ReadFileRequest{Ref: recordsDisk, Path: []byte(path)})
	if err != nil {
		return nil, err
	}
	defer func() { _ = stream.Close() }()
	text := []byte{}
	for stream.Receive() {
		text = append(text, stream.Msg().GetData()...)
	}
	if stream.Err() != nil {
		return nil, ignoreCode(connect.CodeNotFound, stream.Err())
	}
	return text, nil
}

// write replaces a file in one durable step.
func (r *records) write(ctx context.Context, path string, text []byte) error {
	write := func() error {
		stream, err := r.WriteFile(ctx)
		if err == nil {
			// If this fails, the response says why.
			_ = stream.Send(&coppicev1.WriteFileRequest{Disk: recordsDisk, Path: []byte(path), Data: text, End: true})
			_, err = stream.CloseAndReceive()
		}
		return err
	}
	if err := write(); isCode(err, connect.CodeUnavailable) { // A cluster may have been changing its leader.
		return write()
	} else if !isCode(err, connect.CodeNotFound) {
		return err
	}
	if err := r.makeDisk(ctx); err != nil {
		return err
	}
	return write()
}

func (r *records) makeDisk(ctx context.Context) error {
	_, err := r.defaultTenant.CreateTenant(ctx, &coppicev1.CreateTenantRequest{Name: recordsTenant})
	if ignoreCode(connect.CodeAlreadyExists, err) == nil {
		_, err = r.CreateDisk(ctx, &coppicev1.CreateDiskRequest{Name: recordsDisk})
	}
	return ignoreCode(connect.CodeAlreadyExists, err)
}

func ignoreCode(harmless connect.Code, err error) error {
	if isCode(err, harmless) {
		return nil
	}
	return err
}
