package engine

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

// defragCounts says what a history's defragmentations did.
type defragCounts struct {
	joined    int // those that wrote something again
	lostPower int // those of them during which the power failed
}

func TestTheModelDefragmentsThroughPowerCuts(t *testing.T) {
	SkipBulkWork(t)
	var total defragCounts
	for seed := uint64(0); seed < 100 && (total.joined < 10 || total.lostPower == 0); seed++ {
		var h modelRun
		require.NoError(t, h.run(seed, false), "seed %d", seed)
		total.joined += h.defrags.joined
		total.lostPower += h.defrags.lostPower
	}
	require.GreaterOrEqual(t, total.joined, 10)
	require.Positive(t, total.lostPower)
}

// scatter writes a run of small pages in random order.
func (h *modelRun) scatter(disk Ref) error {
	files := h.paths(h.model[disk], modelNode.isFile)
	if len(files) == 0 {
		return nil
	}
	file, start, pageSize := pick(h, files), h.rng.IntN(50_000), h.size(2000)
	for _, page := range h.rng.Perm(8 + h.rng.IntN(16)) {
		offset, data := start+page*pageSize, h.text(pageSize)
		if m := h.model[disk]; m.block && offset+pageSize > len(m.node(file).data) {
			continue
		}
		write := func(s *Files, inos []Ino) error {
			f, err := s.Open(inos[0], true)
			if err != nil {
				return err
			}
			return second(f.WriteAt([]byte(data), int64(offset)))
		}
		err := h.take(func() step {
			h.edit(disk).write(file, offset, data)
			return step{name: "write a page", disk: disk.Disk, run: h.onPaths(disk, write, file)}
		})
		if err != nil || h.host.lostPower() || h.e.store.Halted() != nil {
			return err
		}
	}
	return nil
}

// defragment changes nothing in the model. Trouble is sometimes planned for after the round's commit, so that it meets
// the copying itself.
func (h *modelRun) defragment() error {
	h.trail = append(h.trail, "defragment")
	before := h.e.writeMarks()
	rewritten, err := h.e.defragmenter.Round(context.Background(), h.e.store.Position(),
		func(_ context.Context, step func()) {
			if h.rng.IntN(4) == 0 {
				h.host.planTrouble(h.rng.IntN(6), h.rng.IntN(2) == 0)
			}
			step()
		})
	if rewritten > 0 {
		h.defrags.joined++
	}
	if rewritten > 0 && h.host.lostPower() {
		h.defrags.lostPower++
	}
	if changed := difference(h.e.writeMarks(), before); len(changed) > 0 {
		return fmt.Errorf("defragmenting counted as a write: %q", changed)
	}
	if h.host.injected() && !errors.Is(err, ErrDamaged) || h.host.lostPower() {
		return nil
	}
	return err
}

// writeMarks describes what tells the rest of the engine that a disk has been written.
func (e *Engine) writeMarks() (marks []string) {
	for _, v := range e.disksToDefragment() {
		v.RLock()
		marks = append(marks, fmt.Sprint(v.ID(), v.Edited(), v.LastWrite(), v.Used(), v.Totals(), v.Resume()))
		v.RUnlock()
	}
	return marks
}
