package engine

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/anishathalye/porcupine"
)

// simClient works on whichever node says that it leads, and stays with that node for as long as it is let.
type simClient struct {
	*Simulation
	id    int
	rng   *rand.Rand
	run   *run
	e     *Engine
	steps uint64
}

// work keeps to a timetable, and skips the steps for which it is late. It gives up for good on an engine that keeps it
// waiting.
func (c *simClient) work(ctx context.Context) {
	abandoned := map[*Engine]bool{}
	next := time.Now()
	for ctx.Err() == nil {
		c.steps++
		c.rng = randomFor(c.seed, "client", c.id, c.steps)
		next = next.Add(time.Duration(c.rng.Int64N(int64(150 * time.Millisecond))))
		if time.Now().After(next) {
			continue
		}
		time.Sleep(time.Until(next))
		if c.e == nil || c.run.dead() {
			c.findLeader(abandoned)
			continue
		}
		step, done := *c, make(chan error, 1)
		c.working.Go(func() {
			err := step.step()
			done <- err
			if err != nil && !step.run.dead() && !isOutage(err) {
				step.breaks("%s: %v", step.run.address, err)
			}
		})
		select {
		case err := <-done:
			if err != nil {
				c.e = nil
			}
		case <-time.After(time.Second):
			abandoned[c.e], c.e = true, nil
		}
	}
}

func isOutage(err error) bool {
	return errors.Is(err, ErrUnavailable) || errors.Is(err, ErrClosed) || errors.Is(err, ErrBucket)
}

func (c *simClient) findLeader(abandoned map[*Engine]bool) {
	c.e = nil
	for _, i := range c.rng.Perm(len(c.nodes)) {
		r := c.nodes[i].running()
		if r == nil || r.dead() {
			continue
		}
		if e := r.Leader().Engine; e != nil && !abandoned[e] {
			c.run, c.e = r, e
			return
		}
	}
}

func (c *simClient) step() error {
	kind := c.rng.IntN(25)
	if c.id == 0 { // This client only reads, so that nothing holds it up while its leader is replaced.
		kind = 4
	}
	switch other := c.rng.IntN(simClients); {
	case kind < 4:
		return c.useObject(c.rng.IntN(simKeys), "")
	case kind < 8:
		return c.readNumber(Ref{Disk: "block"}, other, c.syncedSoFar()[other])
	case kind < 12:
		return c.useObject(c.rng.IntN(simKeys), fmt.Sprintf("%d-%d", c.id, c.steps))
	case kind < 19:
		return c.writeNumber(kind < 17)
	case kind < 22:
		return c.rename()
	case kind == 22:
		return c.readNames()
	case kind == 23:
		return c.rollBack()
	}
	name, synced := fmt.Sprintf("c%d-%d", c.id, c.steps), c.syncedSoFar()
	_, err := c.e.Checkpoint(context.Background(), "block", CheckpointOptions{Name: name})
	if err == nil && !c.run.dead() {
		c.locked(func() { c.checkpoints[name] = synced })
	}
	return err
}

// numbered is the same for the same number, and is sometimes larger than a batch.
func numbered(n uint64) []byte {
	size := []int{8, 100, 4096, 4096, 4096, 20_000, 60_000, 600_000}[n*2654435761>>7%8]
	return slices.Repeat(binary.LittleEndian.AppendUint64(nil, n), size/8)
}

func (c *simClient) writeNumber(sync bool) error {
	disk, err := c.e.OpenBlock(context.Background(), Ref{Disk: "block"}, OpenOptions{})
	if err != nil {
		return err
	}
	defer disk.Close()
	if _, err = disk.WriteAt(numbered(c.steps), int64(c.id)*simRegion); err != nil || !sync {
		return err
	} else if err = disk.Sync(); err == nil && !c.run.dead() {
		c.locked(func() { c.synced[c.id] = c.steps })
	}
	return err
}

func (c *simClient) readNumber(ref Ref, client int, least uint64) error {
	disk, err := c.e.OpenBlock(context.Background(), ref, OpenOptions{ReadOnly: true})
	if err != nil {
		return err
	}
	defer disk.Close()
	region := make([]byte, 600_000)
	if _, err := disk.ReadAt(region, int64(client)*simRegion); err != nil || c.run.dead() {
		return err
	}
	if n := binary.LittleEndian.Uint64(region); n < least {
		c.breaks("%s gave write %d of client %d in %s, and %d had been synced", c.run.address, n, client, ref, least)
	} else if want := numbered(n); string(want) != string(region[:len(want)]) {
		c.breaks("write %d of client %d is torn in %s", n, client, ref)
	}
	return nil
}

// The disk "names" has one file for each client, which renames it to ever higher numbers.
func numberedName(client int, number uint64) string { return fmt.Sprint(client, " ", number) }

// numbers returns the number in the name of each client's file. A rename is atomic, so each must have exactly one.
func (c *simClient) numbers(files *Files) (numbers [simClients]uint64, err error) {
	entries, err := files.ReadDir(Root, 0, 100)
	if err != nil {
		return numbers, err
	}
	clients := map[int]bool{}
	for _, entry := range entries {
		var client int
		var number uint64
		must(fmt.Sscan(entry.Name, &client, &number))
		numbers[client], clients[client] = number, true
	}
	if len(entries) != simClients || len(clients) != simClients {
		c.breaks("a rename has half happened on %s: %v", c.run.address, entries)
	}
	return numbers, nil
}

func (c *simClient) rename() error {
	files, err := c.e.OpenFiles(context.Background(), Ref{Disk: "names"}, OpenOptions{})
	if err != nil {
		return err
	}
	defer files.Close()
	numbers, err := c.numbers(files)
	if err != nil || numbers[c.id] > c.steps { // A step that was abandoned may have been overtaken.
		return err
	}
	err = files.Rename(Root, numberedName(c.id, numbers[c.id]), Root, numberedName(c.id, c.steps), RenameNoReplace)
	if errors.Is(err, ErrNotFound) { // Or it may have got in between.
		return nil
	}
	if err != nil {
		return err
	}
	if err := files.Sync(); err != nil || c.run.dead() {
		return err
	}
	c.locked(func() { c.renamed[c.id] = max(c.renamed[c.id], c.steps) })
	return nil
}

func (c *simClient) readNames() error {
	var least [simClients]uint64
	c.locked(func() { least = c.renamed })
	files, err := c.e.OpenFiles(context.Background(), Ref{Disk: "names"}, OpenOptions{ReadOnly: true})
	if err != nil {
		return err
	}
	defer files.Close()
	numbers, err := c.numbers(files)
	if err != nil || c.run.dead() {
		return err
	}
	for client, number := range numbers {
		if number < least[client] {
			c.breaks("%s gave rename %d of client %d, and %d had been synced", c.run.address, number, client,
				least[client])
		}
	}
	return nil
}

// rollBack makes a disk with the file "before", takes a checkpoint, renames the file to "after", and rolls back.
func (c *simClient) rollBack() error {
	ctx, disk := context.Background(), fmt.Sprintf("r%d-%d", c.id, c.steps)
	if _, err := c.e.Create(ctx, disk, CreateOptions{}); err != nil {
		return err
	}
	files, err := c.e.OpenFiles(ctx, Ref{Disk: disk}, OpenOptions{})
	if err != nil {
		return err
	}
	defer files.Close()
	if _, err := files.Make(Root, "before", Spec{Mode: 0o644}); err != nil {
		return err
	}
	if _, err := c.e.Checkpoint(ctx, disk, CheckpointOptions{Name: "good"}); err != nil {
		return err
	}
	if err := files.Rename(Root, "before", Root, "after", RenameNoReplace); err != nil {
		return err
	}
	done, err := c.e.Rollback(ctx, Ref{Disk: disk, Checkpoint: "good"}, RollbackOptions{})
	if err != nil || c.run.dead() {
		return err
	}
	c.locked(func() { c.rollbacks[disk] = done.Saved.Ref.Checkpoint })
	return nil
}

// readRollback checks that a disk was rolled back, and that the state which it had before was saved.
func (c *simClient) readRollback(disk, saved string) error {
	for ref, want := range map[Ref]string{{Disk: disk}: "before", {Disk: disk, Checkpoint: saved}: "after"} {
		files, err := c.e.OpenFiles(context.Background(), ref, OpenOptions{ReadOnly: true})
		if err != nil {
			return err
		}
		entries, err := files.ReadDir(Root, 0, 100)
		if err := errors.Join(err, files.Close()); err != nil {
			return err
		}
		if len(entries) != 1 || entries[0].Name != want {
			return fmt.Errorf("%s holds %v, and not %q", ref, entries, want)
		}
	}
	return nil
}

// swap reads an object's value, and stores another unless that is empty.
type swap struct {
	key   int
	value string
}

const unknown = "?" // the output of an operation that failed, and may or may not have happened

func (c *simClient) useObject(key int, value string) error {
	op := porcupine.Operation{ClientId: c.id, Input: swap{key, value}, Call: time.Now().UnixNano()}
	old, err := c.swap(fmt.Sprint(key), value)
	if op.Output, op.Return = old, time.Now().UnixNano(); err != nil || c.run.dead() {
		op.Output, op.Return = unknown, math.MaxInt64
	}
	c.locked(func() { c.operations = append(c.operations, op) })
	return err
}

func (c *simClient) swap(key, value string) (old string, err error) {
	objects, err := c.e.OpenObjects(context.Background(), Ref{Disk: "objects"})
	if err != nil {
		return "", err
	} else if value == "" {
		found, err := objects.Describe(ObjectRef{Key: key})
		if errors.Is(err, ErrNotFound) {
			return "", nil
		}
		return found.ETag, err
	}
	content, err := objects.Stage(strings.NewReader(value), int64(len(value)), &strings.Builder{})
	if err != nil {
		return "", err
	}
	defer content.Close()
	_, err = objects.Put(NewObject{Key: key, Sums: Sums{ETag: value}, If: func(o *Object) error {
		if old = ""; o != nil {
			old = o.ETag
		}
		return nil
	}}, content)
	return old, err
}

// history leaves out the failed operations that nobody saw, which may as well never have happened.
func (s *Simulation) history() []porcupine.Operation {
	seen := map[any]bool{}
	for _, op := range s.operations {
		seen[op.Output] = op.Output != ""
	}
	return slices.DeleteFunc(s.operations, func(op porcupine.Operation) bool {
		return op.Output == unknown && !seen[op.Input.(swap).value]
	})
}

var registers = porcupine.Model{
	Init: func() any { return [simKeys]string{} },
	Step: func(state, input, output any) (bool, any) {
		values, in := state.([simKeys]string), input.(swap)
		ok := output == unknown || output == values[in.key]
		if in.value != "" {
			values[in.key] = in.value
		}
		return ok, values
	},
}
