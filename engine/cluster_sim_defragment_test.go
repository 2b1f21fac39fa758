package engine

import (
	"bytes"
	"context"
	"encoding/binary"
	"slices"
	"time"
)

// One client writes every page of the disk "pages" in random order, syncs, and has the leader defragment it. Each pass
// fills the pages with a higher number.
const simPageCount, simPageSize = 24, 512

// simPages is guarded by the simulation's lock.
type simPages struct {
	synced    uint64 // the last pass that was synced
	rewritten int64
}

func numberedPage(pass uint64, page int) []byte {
	return slices.Repeat(binary.LittleEndian.AppendUint64(nil, pass*simPageCount+uint64(page)), simPageSize/8)
}

// startDefragmenting makes the disk, and returns its client.
func (s *Simulation) startDefragmenting() func(context.Context) {
	_, f := s.leader()
	must(f.Create(s.t.Context(), "pages", CreateOptions{Kind: KindBlock, Size: simPageCount * simPageSize}))
	time.Sleep(time.Second) // Even a broken leader has stored that by then.
	return func(ctx context.Context) {
		c := &simClient{Simulation: s}
		for ; ctx.Err() == nil; time.Sleep(200 * time.Millisecond) {
			c.steps++
			c.rng = randomFor(c.seed, "pages", c.steps)
			c.findLeader(nil)
			if c.e == nil {
				continue
			}
			if err := c.scatterAndDefragment(ctx); err != nil && !c.run.dead() && !isOutage(err) {
				c.breaks("%s: defragment: %v", c.run.address, err)
			}
		}
	}
}

func (c *simClient) scatterAndDefragment(ctx context.Context) error {
	if err := c.readPages(); err != nil {
		return err
	}
	disk, err := c.e.OpenBlock(context.Background(), Ref{Disk: "pages"}, OpenOptions{})
	if err != nil {
		return err
	}
	defer disk.Close()
	for _, page := range c.rng.Perm(simPageCount) {
		if _, err := disk.WriteAt(numberedPage(c.steps, page), int64(page)*simPageSize); err != nil {
			return err
		}
	}
	if err := disk.Sync(); err != nil || c.run.dead() {
		return err
	}
	c.locked(func() { c.pages.synced = c.steps })

	return c.e.store.Lifetime().Run(func() error {
		rewritten, err := c.e.defragmenter.Round(ctx, c.e.store.Position(), c.e.store.RunWhenIdle)
		c.locked(func() { c.pages.rewritten += rewritten })
		return err
	})
}

// readPages checks that each page is in its place, and is no older than the last synced pass.
func (c *simClient) readPages() error {
	var least uint64
	c.locked(func() { least = c.pages.synced })
	disk, err := c.e.OpenBlock(context.Background(), Ref{Disk: "pages"}, OpenOptions{ReadOnly: true})
	if err != nil {
		return err
	}
	defer disk.Close()
	all := make([]byte, simPageCount*simPageSize)
	if _, err := disk.ReadAt(all, 0); err != nil || c.run.dead() || least == 0 {
		return err
	}
	for page := range simPageCount {
		got := all[page*simPageSize:][:simPageSize]
		pass := binary.LittleEndian.Uint64(got) / simPageCount
		if pass < least || !bytes.Equal(got, numberedPage(pass, page)) {
			c.breaks("%s gave page %d from pass %d, and %d had been synced", c.run.address, page, pass, least)
		}
	}
	return nil
}
