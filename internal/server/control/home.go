package control

import (
	"cmp"
	"context"
	"slices"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/machine"
)

func (diskService) GetHome(ctx context.Context, r *coppicev1.GetHomeRequest) (*coppicev1.GetHomeResponse, error) {
	ref, err := engine.ParseRef(r.GetRef())
	if err != nil {
		return nil, err
	}
	holders, err := caller(ctx).Holders(ctx, ref)
	if err != nil {
		return nil, err
	}
	home := &coppicev1.GetHomeResponse{}
	home.Machine, _ = ctx.Value(machineKey{}).(string)
	for _, ofAncestor := range holders[1:] {
		home.Dir = cmp.Or(home.GetDir(), mountPoint(ofAncestor, r.GetHost()))
	}
	home.Inherited = home.GetDir() != ""
	// A checkpoint's origin is its own disk.
	if own := mountPoint(holders[0], r.GetHost()); own != "" && (!home.GetInherited() || ref.Checkpoint != "") {
		home.Dir, home.Inherited = own, false
	}
	return home, nil
}

// mountPoint returns the directory of the first holder that is a mount on a host, or else of the first that is a mount.
func mountPoint(holders []string, host string) (first string) {
	for _, holder := range holders {
		on, dir := machine.ParseHolder(holder)
		if dir != "" && on == host {
			return dir
		}
		first = cmp.Or(first, dir)
	}
	return first
}

// belowMountPoint returns the rest of a path that starts where a disk, or one that it was branched from, is mounted.
func belowMountPoint(ctx context.Context, ref engine.Ref, absolute string) (rest string, found bool) {
	holders, _ := caller(ctx).Holders(ctx, ref) // A disk that has gone is mounted nowhere.
	for _, holder := range slices.Concat(holders...) {
		if _, dir := machine.ParseHolder(holder); dir != "" && isWithin(absolute, dir) {
			return absolute[len(dir):], true
		}
	}
	return "", false
}
