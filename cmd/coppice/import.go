package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/cli/ext4"
	"github.com/coppicefs/coppice/internal/cli/oci"
	"github.com/coppicefs/coppice/internal/disk/acl"
	"github.com/coppicefs/coppice/internal/protocol/result"
	"github.com/coppicefs/coppice/internal/protocol/transfer"
)

func (a *app) createFrom(
	ctx context.Context, request *coppicev1.CreateDiskRequest, source string, platform oci.Platform,
) error {
	if source == "" {
		return usagef("--from needs a path")
	}
	imported, err := (&importer{app: a, disk: request, platform: platform}).run(ctx, source)
	if err != nil {
		return err
	}
	return a.print(imported, func(p page) { printCreated(p, imported.Disk) })
}

// imageConfig is what a container image says of the commands that run in it.
type imageConfig struct {
	Env       []string
	User, Dir string
}

// importRoot makes a block disk that holds an ext4 root, from anything that create --from takes. A raw image is taken
// as it is. Anything else becomes a new ext4 of size bytes, or if that is zero, one with about 8 GiB free.
func (a *app) importRoot(ctx context.Context, disk, source string, size int64) (imageConfig, error) {
	request := &coppicev1.CreateDiskRequest{Name: disk, Kind: string(engine.KindBlock), Size: size}
	imported, err := (&importer{app: a, disk: request, isRoot: true}).run(ctx, source)
	if err != nil || imported.Image == nil {
		return imageConfig{}, err
	}
	return imageConfig{Env: imported.Image.Env, User: imported.Image.User, Dir: imported.Image.Dir}, nil
}

// importer makes one disk from a source.
type importer struct {
	*app
	disk     *coppicev1.CreateDiskRequest
	platform oci.Platform
	// isRoot says that the disk must hold ext4, whatever the source.
	isRoot bool

	dataSize  int64
	shareWith []string
}

func (im *importer) wantsBlockDisk() bool { return im.disk.GetKind() == string(engine.KindBlock) }

func (im *importer) run(ctx context.Context, source string) (imported result.Imported, err error) {
	if reference, ok := strings.CutPrefix(source, oci.Scheme); ok {
		imported, err = im.fromRegistry(ctx, reference)
	} else {
		imported, err = im.fromPath(ctx, source)
	}
	if err != nil {
		return imported, fmt.Errorf("cannot import %s: %w", source, cmp.Or(ctx.Err(), err))
	}
	warnOfDroppedACLs(imported)
	return imported, nil
}

func (im *importer) fromRegistry(ctx context.Context, reference string) (result.Imported, error) {
	image, err := oci.FromRegistry(ctx, reference, im.platform)
	if err != nil {
		return result.Imported{}, err
	}
	return im.fromImage(ctx, image)
}

func (im *importer) fromPath(ctx context.Context, path string) (_ result.Imported, err error) {
	f := os.Stdin
	if path != "-" {
		if f, err = os.Open(path); err != nil {
			return result.Imported{}, err
		}
		defer f.Close()
	}
	stopClosing := context.AfterFunc(ctx, func() { _ = f.Close() }) // This ends a long read of it.
	defer stopClosing()

	mayBeAnyBytes := im.wantsBlockDisk() && !im.isRoot
	if im.dataSize, err = im.dataSizeForQuota(ctx, f, mayBeAnyBytes); err != nil {
		return result.Imported{}, err
	}
	input, err := transfer.Identify(f, mayBeAnyBytes)
	if err != nil {
		return result.Imported{}, err
	}
	content, err := oci.Look(input, im.platform)
	if err != nil {
		return result.Imported{}, err
	}
	defer content.Close()
	switch {
	case content.Image != nil:
		return im.fromImage(ctx, content.Image)
	case im.platform.IsSet():
		return result.Imported{}, errors.New("it is not a container image, so --platform does not apply")
	case input.Kind == engine.KindBlock:
		return im.fromRawImage(ctx, input)
	case im.wantsBlockDisk():
		return im.fromTree(ctx, func(tree *transfer.Tree, progress io.Writer) error {
			return tree.Add(observed(content.Source, progress))
		})
	}
	return im.upload(ctx, content.Source)
}

func (im *importer) fromRawImage(ctx context.Context, input transfer.Input) (result.Imported, error) {
	switch size := im.disk.GetSize(); {
	case im.isRoot && !input.HoldsExt4:
		return result.Imported{}, errors.New("it is neither an archive nor an ext4 file system with no partition table")
	case !im.isRoot && size > 0 && size < input.Size:
		return result.Imported{}, fmt.Errorf("it has %d bytes, which is more than --block allows", input.Size)
	}
	im.disk.Kind, im.disk.Size = string(engine.KindBlock), max(im.disk.GetSize(), input.Size)
	return im.upload(ctx, input.Source)
}

func (im *importer) fromImage(ctx context.Context, image *oci.Image) (result.Imported, error) {
	if !im.wantsBlockDisk() {
		if err := im.shareLayers(ctx, image.LayerIDs()); err != nil {
			return result.Imported{}, err
		}
	}
	imported, err := im.fromTree(ctx, image.Unpack)
	config := image.Config
	imported.Image = &result.ContainerImage{
		ID: image.ID, Platform: image.Platform, User: config.User, Dir: config.WorkingDir,
		Env: append([]string{}, config.Env...), Entrypoint: append([]string{}, config.Entrypoint...),
		Cmd: append([]string{}, config.Cmd...),
	}
	return imported, err
}

// fromTree has fill put all the files in a tree, and then imports that, as files or as ext4.
func (im *importer) fromTree(
	ctx context.Context, fill func(tree *transfer.Tree, progress io.Writer) error,
) (result.Imported, error) {
	// The server would refuse a name that is taken, but only after all the reading.
	if _, err := im.client.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: im.disk.GetName()}); err == nil {
		return result.Imported{}, connect.NewWireError(connect.CodeAlreadyExists,
			fmt.Errorf("disk %q already exists", im.disk.GetName()))
	}
	tree, err := transfer.NewTree()
	if err != nil {
		return result.Imported{}, err
	}
	defer tree.Close()
	bar := progress("reading", -1)
	err = fill(tree, cancellable{ctx, bar})
	_ = bar.Close()
	if err != nil {
		return result.Imported{}, err
	}

	source := tree.Source()
	if im.wantsBlockDisk() {
		plan, err := ext4.NewPlan(tree, im.disk.GetSize())
		if err != nil {
			return result.Imported{}, err
		}
		im.disk.Size, source = plan.Size, transfer.FromWrites(plan.Size, plan.Write)
	}
	im.dataSize = tree.DataSize()
	if len(im.shareWith) > 0 { // Any of the data may turn out to be stored already.
		im.dataSize = 0
	}
	imported, err := im.upload(ctx, source)
	imported.DroppedACLs = result.DroppedACLsOf(tree.Report.DroppedACLs)
	imported.DroppedACLCount = tree.Report.DroppedACLCount
	return imported, err
}

// cancellable is a writer that fails once its context has ended.
type cancellable struct {
	ctx context.Context
	io.Writer
}

func (c cancellable) Write(p []byte) (int, error) {
	_, _ = c.Writer.Write(p)
	return len(p), c.ctx.Err()
}

// observed returns a source that also writes its data to progress.
func observed(source transfer.Source, progress io.Writer) transfer.Source {
	return func(put transfer.Sink) error {
		return source(func(piece *coppicev1.Piece) error {
			if _, err := progress.Write(piece.GetData()); err != nil {
				return err
			}
			return put(piece)
		})
	}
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
func (a *app) dataSizeForQuota(ctx context.Context, f *os.File, forBlockDisk bool) (int64, error) {
	status, err := a.client.GetStatus(ctx, &coppicev1.GetStatusRequest{})
	if err != nil || status.GetQuota() == 0 {
		return 0, err
	}
	return transfer.DataSize(f, forBlockDisk, status.GetQuota())
}

// upload has the server make the disk of a source's pieces.
func (im *importer) upload(ctx context.Context, source transfer.Source) (result.Imported, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := im.client.ImportDisk(ctx)
	if err != nil {
		return result.Imported{}, err
	}
	var sendErr error
	send := func(step *coppicev1.ImportDiskRequest) error {
		sendErr = stream.Send(step)
		return sendErr
	}
	bar := progress("importing", -1)
	defer bar.Close()

	first := &coppicev1.ImportDiskRequest{
		Step: &coppicev1.ImportDiskRequest_Disk{Disk: im.disk}, DataSize: im.dataSize, ShareWith: im.shareWith,
	}
	if send(first) == nil {
		err = source(func(piece *coppicev1.Piece) error {
			_ = bar.Add(len(piece.GetData()))
			return send(&coppicev1.ImportDiskRequest{Step: &coppicev1.ImportDiskRequest_Piece{Piece: piece}})
		})
	}
	if sendErr == nil && err != nil {
		return result.Imported{}, err
	} else if sendErr == nil {
		_ = send(&coppicev1.ImportDiskRequest{Step: &coppicev1.ImportDiskRequest_End{End: true}})
	}
	if sendErr != nil && !errors.Is(sendErr, io.EOF) { // EOF means that the server has answered early
		return result.Imported{}, sendErr
	}
	response, err := stream.CloseAndReceive()
	if err != nil {
		return result.Imported{}, err
	}
	return result.ImportedOf(response), nil
}
