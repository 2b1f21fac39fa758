package engine

import (
	"context"
	"errors"
	"time"

	"github.com/coppicefs/coppice/engine/internal/objectfs"
)

// A change to an object of very many extents is one large op, which takes much memory and holds up commits,
// and so everyone. Such changes run one at a time, and each is followed by a pause that is a multiple of its time.
const (
	bulkyPause    = 4
	maxBulkyPause = 5 * time.Second
)

// pacingBulky runs a change as a small one. If that turns out not to be so, it runs it again in its turn.
func (e *Engine) pacingBulky(ctx context.Context, change func(bulky bool) error) error {
	if err := change(false); !errors.Is(err, objectfs.ErrBulky) {
		return err
	} else if e.bulky.Acquire(ctx, 1) != nil {
		return causeOf(ctx)
	}
	defer func(began time.Time) {
		time.AfterFunc(min(bulkyPause*time.Since(began), maxBulkyPause), func() { e.bulky.Release(1) })
	}(time.Now())
	return change(true)
}
