// Package speed measures a running server through its client, on scratch disks of its own. It needs no root and no
// mount.
package speed

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
)

// Chunk is the size of a sequential request.
const Chunk = 1 << 20

const (
	block = 4 << 10
	// A latency is sampled until either of these limits is reached.
	maxSamples, sampleTime = 1000, 2 * time.Second
	// scratchTTL is when the scratch disks expire, in case the run is killed.
	scratchTTL     = 6 * time.Hour
	cleanupTimeout = 5 * time.Second
	hugeDisk       = 16 << 40
)

// Report is the result of a run, and is the command's JSON.
type Report struct {
	// Sync is the time of a 4 KiB write and its sync.
	Sync Latency `json:"sync"`
	// These are in bytes a second. The write includes its sync.
	Write       float64      `json:"write_bytes_per_second"`
	Read        float64      `json:"read_bytes_per_second"`
	Checkpoints []Checkpoint `json:"checkpoints"`
}

// Latency summarizes timings, in seconds.
type Latency struct {
	Median  float64 `json:"median_seconds"`
	P99     float64 `json:"p99_seconds"`
	Samples int     `json:"samples"`
}

// Checkpoint is the time of a checkpoint, on a disk of a given size that holds a given amount of data.
type Checkpoint struct {
	Size int64 `json:"size"`
	Data int64 `json:"data"`
	Latency
}

type run struct {
	*client.Client
	prefix string
	disks  []string
}

// Measure writes about size bytes, which must be a multiple of Chunk, and then removes them. It calls progress at the
// start of each step.
func Measure(ctx context.Context, c *client.Client, size int64, progress func(string)) (report Report, err error) {
	r := &run{Client: c, prefix: "bench-" + strings.ToLower(rand.Text()[:8])}
	defer func() {
		removeErr := r.removeDisks(ctx)
		if ctx.Err() != nil { // The user knows of the interruption, so a failed cleanup matters more.
			err = cmp.Or(removeErr, err)
		} else {
			err = errors.Join(err, removeErr)
		}
	}()
	report.Checkpoints = []Checkpoint{
		{Size: Chunk}, {Size: size, Data: size}, {Size: hugeDisk, Data: min(size/8, 10_000*block)},
	}
	for i, fill := range []func(*attach.Image) error{
		func(disk *attach.Image) (err error) {
			progress("Timing syncs")
			report.Sync, err = timeSyncs(ctx, disk)
			if err != nil {
				return err
			}
			return disk.Punch(0, Chunk)
		},
		func(disk *attach.Image) (err error) {
			progress("Writing and reading")
			report.Write, report.Read, err = timeStreams(ctx, disk, size)
			return err
		},
		func(disk *attach.Image) error {
			progress("Timing checkpoints")
			return scatter(ctx, disk, report.Checkpoints[2])
		},
	} {
		if err := r.withNewDisk(ctx, report.Checkpoints[i].Size, fill); err != nil {
			return report, err
		}
	}
	return report, r.timeCheckpoints(ctx, report.Checkpoints)
}

func (r *run) withNewDisk(ctx context.Context, size int64, use func(*attach.Image) error) error {
	name := fmt.Sprint(r.prefix, "-", len(r.disks)+1)
	request := &coppicev1.CreateDiskRequest{
		Name: name, Kind: string(engine.KindBlock), Size: size, Ttl: durationpb.New(scratchTTL),
	}
	cleanupCtx, done := withCleanupTime(ctx)
	defer done()
	_, err := r.CreateDisk(cleanupCtx, request)
	if err == nil || cleanupCtx.Err() != nil { // After a timeout, the disk may still be created.
		r.disks = append(r.disks, name)
	}
	if err != nil {
		return fmt.Errorf("make a scratch disk: %w", err)
	}
	disk, err := attach.OpenImage(ctx, r.Client, name)
	if err != nil {
		return err
	}
	used := make(chan error, 1)
	go func() {
		useErr := use(disk)
		closeErr := disk.Close()
		used <- cmp.Or(useErr, closeErr)
	}()
	select {
	case err := <-used:
		return err
	case <-cleanupCtx.Done(): // An image would wait minutes for its server.
		return ctx.Err()
	}
}

// withCleanupTime returns a context that ends a while after ctx, so that an interrupted run can clean up.
func withCleanupTime(ctx context.Context) (context.Context, context.CancelFunc) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(cleanupTimeout, cancel) })
	return longer, func() { stop(); cancel() }
}

func (r *run) removeDisks(ctx context.Context) (err error) {
	ctx, done := withCleanupTime(ctx)
	defer done()
	for _, name := range r.disks {
		if _, failure := r.Remove(ctx, &coppicev1.RemoveRequest{Ref: name, Force: true, Purge: true}); failure != nil {
			err = cmp.Or(err,
				fmt.Errorf("the scratch disks %s-* stay until they expire: %s", r.prefix, failure.Error()))
		}
	}
	return err
}

func (r *run) timeCheckpoints(ctx context.Context, disks []Checkpoint) error {
	var calls []func() error
	for _, name := range r.disks {
		calls = append(calls, func() error {
			_, err := r.CreateCheckpoint(ctx, &coppicev1.CreateCheckpointRequest{Disk: name})
			return err
		})
	}
	took, err := timeInterleaved(ctx, maxSamples/10, calls...)
	for i := range took {
		disks[i].Latency = took[i]
	}
	return err
}

// timeInterleaved times each call once a round, so that a change in the machine's load falls on all alike.
func timeInterleaved(ctx context.Context, rounds int, calls ...func() error) (took []Latency, err error) {
	samples := make([][]float64, len(calls))
	for round, first := 0, time.Now(); round < rounds && (round < 5 || time.Since(first) < sampleTime); round++ {
		for i := range calls {
			next, began := (i+round)%len(calls), time.Now()
			if err := cmp.Or(calls[next](), ctx.Err()); err != nil {
				return nil, err
			}
			samples[next] = append(samples[next], time.Since(began).Seconds())
		}
	}
	for _, s := range samples {
		slices.Sort(s)
		took = append(took, Latency{s[len(s)/2], s[(len(s)*99+99)/100-1], len(s)})
	}
	return took, nil
}
