package main

import (
	"fmt"
	"math/rand/v2"
	"os"
	"syscall"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

const (
	block       = 4 << 10
	ancestors   = 1000
	branches    = 1000
	filesPerDir = 1000
	calls       = 501
)

// history times checkpoints and branches through the API, on an empty disk and on large ones.
func history(r *run) {
	r.prepare(func(e *engine.Engine) {
		must(e.Create(r.ctx, "empty", engine.CreateOptions{}))
		r.fragment(e, "fragmented")
		must(e.Create(r.ctx, "files", engine.CreateOptions{Fill: makeFiles}))
		r.descend(e, 1<<20)
	})
	disks := []struct{ name, what string }{
		{"empty", "an empty disk"},
		{"fragmented", fragmented()},
		{"files", scaledText(million) + " files"},
		{generation(scaled(ancestors)), scaledText(ancestors) + " ancestors"},
	}
	r.timeCalls("Checkpoint", disks, func(disk string, round int) {
		must(r.CreateCheckpoint(r.ctx, &coppicev1.CreateCheckpointRequest{Disk: disk, Name: fmt.Sprint("r", round)}))
	})
	r.timeCalls("Branch", disks, func(disk string, round int) {
		must(r.CreateBranch(r.ctx, &coppicev1.CreateBranchRequest{
			Source: disk + "@r0", Name: fmt.Sprint(disk, "-", round),
		}))
	})

	took := interleave(*rounds*3, func(round int) float64 {
		return seconds(func() { r.branchMany("files@r0", fmt.Sprint("many", round)) })
	})
	figure{name: scaledText(branches) + " branches at once", unit: ms, ours: took[0]}.atMost(scaled(0.1))
}

func (r *run) branchMany(source, name string) {
	must(r.CreateBranch(r.ctx, &coppicev1.CreateBranchRequest{
		Source: source, Name: name, Count: int32(scaled(branches)),
	}))
}

func (r *run) timeCalls(verb string, disks []struct{ name, what string }, call func(disk string, round int)) {
	floor := must(os.Create(r.path("floor")))
	defer floor.Close()
	page := make([]byte, block)
	candidates := []func(int) float64{func(int) float64 {
		return seconds(func() {
			must(floor.WriteAt(page, 0))
			check(syscall.Fdatasync(int(floor.Fd())))
		})
	}}
	for _, disk := range disks {
		candidates = append(candidates, func(round int) float64 { return seconds(func() { call(disk.name, round) }) })
	}
	syncHost()
	took := interleave(calls, candidates...)
	figure{verb + " of " + disks[0].what, ms, took[1], "one fdatasync", took[0]}.excessAtMost(0.001)
	for i, disk := range disks[1:] {
		figure{verb + ", " + disk.what, ms, took[i+2], disks[0].what, took[1]}.ratioAtMost(1.3)
	}
}

func fragmented() string { return "16 TiB in " + scaledText(million) + " extents" }

// fragment makes a 16 TiB block disk with a million extents for each step of the scale.
func (r *run) fragment(e *engine.Engine, name string) {
	const size = 16 << 40
	must(e.Create(r.ctx, name, engine.CreateOptions{Kind: engine.KindBlock, Size: size}))
	disk := must(e.OpenBlock(r.ctx, engine.Ref{Disk: name}, engine.OpenOptions{}))
	defer disk.Close()
	sector, rng := make([]byte, 512), rand.New(rand.NewPCG(1, 0))
	ordered := scaled[int64](million) - million // Writing in order is far quicker once the disk's tree outgrows memory.
	for i := range ordered {
		must(disk.WriteAt(sector, i*(size/block/ordered)*block))
	}
	for range million {
		must(disk.WriteAt(sector, rng.Int64N(size/block)*block))
	}
}

func makeFiles(files *engine.Files) error {
	return makeDirs(files, scaled(million)/filesPerDir, filesPerDir)
}

func generation(n int) string { return fmt.Sprint("g", n) }

// descend makes a full block disk, and a line of branches below it that each change one block.
func (r *run) descend(e *engine.Engine, size int64) {
	must(e.Create(r.ctx, generation(0), engine.CreateOptions{Kind: engine.KindBlock, Size: size}))
	data, rng := make([]byte, size), rand.New(rand.NewPCG(1, 0))
	for n := range scaled(ancestors) {
		ref := engine.Ref{Disk: generation(n)}
		disk := must(e.OpenBlock(r.ctx, ref, engine.OpenOptions{}))
		if n == 0 {
			must(disk.WriteAt(data, 0))
		}
		must(disk.WriteAt(data[:block], rng.Int64N(size/block)*block))
		check(disk.Close())
		must(e.Branch(r.ctx, ref, generation(n+1)))
	}
}

// depth compares reads of a first branch and of its thousandth descendant.
func depth(r *run) {
	r.prepare(func(e *engine.Engine) { r.descend(e, diskSize) })
	at := func(n int) func(int) float64 {
		return func(int) float64 { return r.fio(r.NBD(generation(n)), randomRead).Read.IOPS }
	}
	rates := interleave(*rounds*3, at(scaled(ancestors)), at(1))
	figure{
		"Time per random read, " + scaledText(ancestors) + " branches deep", µs, rates[0].per(1), "1 deep",
		rates[1].per(1),
	}.ratioAtMost(1.1)
}
