package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/disk/acl"
	"github.com/coppicefs/coppice/internal/protocol/result"
	"github.com/coppicefs/coppice/internal/protocol/transfer"
)

func (a *app) createFrom(ctx context.Context, request *coppicev1.CreateDiskRequest, path string) error {
	if path == "" {
		return usagef("--from needs a path")
	}
	response, err := a.importDisk(ctx, request, path)
	if err != nil {
		return err
	}
	imported := result.ImportedOf(response)
	warnOfDroppedACLs(imported)
	return a.print(imported, func(p page) { printCreated(p, imported.Disk) })
}

func warnOfDroppedACLs(imported result.Imported) {
	const mostNamed = 20
	for _, d := range imported.DroppedACLs[:min(len(imported.DroppedACLs), mostNamed)] {
		outcome := "its mode stays " + d.Mode
		if d.Mode != d.OldMode {
			outcome = fmt.Sprintf("its mode is %s in place of %s, so that nobody gains access", d.Mode, d.OldMode)
		}
		if slices.Contains(d.Kinds, "default") {
			outcome += "; new files in it will follow the umask"
		}
		kinds := strings.Join(d.Kinds, " and ")
		warn(fmt.Errorf("the %s ACL of %q, since disks store only POSIX ACLs, of up to %d entries "+
			"whose names are known "+
			"here; %s", kinds, d.Path, acl.MaxEntries, outcome))
	}
	if imported.DroppedACLCount > mostNamed {
		warn(fmt.Errorf("the ACLs of %d more paths", imported.DroppedACLCount-mostNamed))
	}
}

// dataSizeForQuota measures an import, so that the server purges nothing for one that could never fit the tenant's
// quota. That reads the input an extra time, so it returns zero if there is no quota.
func (a *app) dataSizeForQuota(ctx context.Context, f *os.File, raw bool) (int64, error) {
	status, err := a.client.GetStatus(ctx, &coppicev1.GetStatusRequest{})
	if err != nil || status.GetQuota() == 0 {
		return 0, err
	}
	return transfer.DataSize(f, raw, status.GetQuota())
}

func (a *app) importDisk(
	ctx context.Context, request *coppicev1.CreateDiskRequest, path string,
) (response *coppicev1.ImportDiskResponse, err error) {
	f := os.Stdin
	if path != "-" {
		if f, err = os.Open(path); err != nil {
			return nil, err
		}
		defer f.Close()
	}
	dataSize, err := a.dataSizeForQuota(ctx, f, request.GetKind() != "")
	if err != nil {
		return nil, fmt.Errorf("cannot import %s: %w", path, err)
	}
	input, err := transfer.Identify(f, request.GetKind() != "")
	if err != nil {
		return nil, err
	} else if request.GetSize() > 0 && request.GetSize() < input.Size {
		return nil, fmt.Errorf("%s has %d bytes, which is more than --block allows", path, input.Size)
	}
	request.Kind, request.Size = string(input.Kind), max(request.GetSize(), input.Size)

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := a.client.ImportDisk(ctx)
	if err != nil {
		return nil, err
	}
	var sendErr error
	send := func(step *coppicev1.ImportDiskRequest) error {
		sendErr = stream.Send(step)
		return sendErr
	}
	bar := progress("importing", -1)
	defer bar.Close()

	first := &coppicev1.ImportDiskRequest{Step: &coppicev1.ImportDiskRequest_Disk{Disk: request}, DataSize: dataSize}
	if send(first) == nil {
		err = input.Source(func(piece *coppicev1.Piece) error {
			_ = bar.Add(len(piece.GetData()))
			return send(&coppicev1.ImportDiskRequest{Step: &coppicev1.ImportDiskRequest_Piece{Piece: piece}})
		})
	}
	if sendErr == nil && err != nil {
		return nil, fmt.Errorf("cannot import %s: %w", path, err)
	} else if sendErr == nil {
		_ = send(&coppicev1.ImportDiskRequest{Step: &coppicev1.ImportDiskRequest_End{End: true}})
	}
	if sendErr != nil && !errors.Is(sendErr, io.EOF) { // EOF means that the server has answered early
		return nil, sendErr
	}
	if response, err = stream.CloseAndReceive(); err != nil {
		return nil, fmt.Errorf("cannot import %s: %w", path, err)
	}
	return response, nil
}
