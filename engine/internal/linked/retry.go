package linked

import (
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// maxRepeats is how often an operation may ask again for what it has just been given.
const maxRepeats = 8

// Run runs an operation on the tree. Whenever that fails with filesys.NotImported, Run imports what it lacks and runs
// it again. The operation must use the guard for its reads, and hold no lock when it returns. Replay is set for an
// operation that a client is repeating after a restart.
func (ld *Loader) Run(ctx context.Context, replay bool, operate func(filesys.ImportGuard) error) error {
	op := ld.Begin()
	op.Replay = replay
	var guard filesys.ImportGuard = linkfs.Guard{Freshness: op}
	var last filesys.NotImported
	for repeats := 0; ; {
		err := operate(guard)
		need, lacking := errors.AsType[filesys.NotImported](err)
		if !lacking {
			return err
		}
		if need == last {
			repeats++
		} else {
			last, repeats = need, 0
		}
		if repeats > maxRepeats {
			return errs.New(errs.ErrDamaged, "inode %d cannot be imported from its linked bucket", need.Ino)
		}
		if err := op.Import(ctx, need); err != nil {
			return err
		}
	}
}
