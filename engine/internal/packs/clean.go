package packs

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Effort is the share of a pack that must be live for it to be left alone.
type Effort float64

const (
	// Routine copies at most one byte for every two that it frees.
	Routine Effort = 1.0 / 3
	// OutOfSpace is for a bucket that is running out of room.
	OutOfSpace Effort = 0.7
	// Thorough also rewrites what an older key seals, and tries damaged packs again.
	Thorough Effort = 0.9
)

// smallRun is how many small packs in a row are worth merging.
const smallRun = 8

// cleaner is what one cleaning remembers for the next. Store.mu guards it.
type cleaner struct {
	dead    int64           // the dead bytes that the last cleaning left
	listed  bool            // every object that no manifest lists is known as garbage
	damaged map[string]bool // packs, and HEAD for the manifests
	copied  int64           // the live bytes that jobs have rewritten

	everListed bool // what earlier owners recorded of garbage has been matched with a listing
	deleted    bool // garbage has been deleted since old versions were last purged
	unrecorded bool // there is garbage that is worth a manifest to record
	// cleanedHomes has the tenants' own buckets that had nothing to clean, and the position of their last flush then.
	cleanedHomes map[journal.Home]journal.Position
}

func (s *Store) markDamaged(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleaner.damaged[name] = true
}

func (s *Store) isDamaged(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.cleaner.damaged[name]
}

// WorthCleaning reports whether enough has died, or enough small packs have gathered, to pay for a
// look at every count. It is told the live bytes of the commit that the bucket holds.
func (s *Store) WorthCleaning(live int64) bool {
	e := s.current.Load()
	packed := s.PackedBytes()
	s.mu.Lock()
	fresh := packed - live - s.cleaner.dead
	s.mu.Unlock()
	if fresh > max(packed/32, s.opts.PackBytes/16) {
		return true
	}
	return slices.ContainsFunc(slices.Collect(maps.Values(e.tables)), func(t table) bool {
		return len(s.plan(t, (*record.Pack).GetBytes, guide{effort: Routine})) > 0
	})
}

// Hold keeps any later Clean away from a home's packs, until it is released.
func (s *Store) Hold(home journal.Home) (release func()) {
	add := func(n int) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.held[home] += n
		if s.held[home] == 0 {
			delete(s.held, home)
		}
	}
	add(1)
	return func() { add(-1) }
}

func (s *Store) isHeld(home journal.Home) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.held[home] > 0
}

// Cleaned is the outcome of Clean, in bytes.
type Cleaned struct {
	// Written is the new packs.
	Written int64
	// Released is the holes punched, and the whole segments that are no longer resident packs. Neither leaves garbage.
	Released int64
}

// Clean drops dead packs and merges sparse or small ones, going by a commit that the bucket holds or
// once held. What is dead there is dead for good. Going by a later one breaks the bucket's own catalog
// until the next flush. It calls published after each swap.
func (s *Store) Clean(
	ctx context.Context, commit *index.Snapshot, effort Effort, published func() error,
) (Cleaned, error) {
	if err := requireCounted(commit); err != nil {
		return Cleaned{}, err
	}
	return s.clean(ctx, guide{commit: commit, effort: effort}, published)
}

func requireCounted(commit *index.Snapshot) error {
	if commit.Applied.GetUncounted().Journal() != (journal.Addr{}) {
		return errs.New(errs.ErrBusy, "nothing is cleaned until the store's references have been counted")
	}
	return nil
}

// guide is what a cleaning goes by.
type guide struct {
	commit *index.Snapshot
	effort Effort
	pinned map[string]bool // the packs to leave alone
}

func (s *Store) clean(ctx context.Context, g guide, published func() error) (done Cleaned, err error) {
	if err := s.Verify(ctx); err != nil {
		return done, err
	}
	done.Released, err = s.punchDeadRuns(ctx, g)
	if err != nil {
		return Cleaned{}, err
	}
	jobs, dead, err := s.planJobs(g)
	var damage error
	for i := 0; i < len(jobs) && err == nil; i++ {
		err = s.rewrite(ctx, g.commit, jobs[i], &done)
		switch {
		case err == nil:
			dead -= jobs[i].dead
			err = published()
		case errors.Is(err, errs.ErrDamaged):
			damage, err = err, nil
		case errors.Is(err, errExtended):
			err = nil
		}
	}
	if err == nil && g.effort == Thorough {
		err = s.renewManifests(ctx)
	}
	if err == nil {
		s.mu.Lock()
		s.cleaner.dead = dead
		s.mu.Unlock()
	}
	return done, cmp.Or(err, damage)
}

// job replaces neighbouring packs of one table with packs of what is live in them, or drops dead packs.
type job struct {
	packs      table
	live, dead int64
}

// planJobs returns the work to do, and the dead bytes in the packs.
func (s *Store) planJobs(g guide) (jobs []job, dead int64, err error) {
	var drop job
	e := s.current.Load()
	for key, t := range e.tables {
		if s.isHeld(key.Home) {
			continue
		}
		live, kept := map[*record.Pack]int64{}, table{}
		for _, p := range t.upTo(MarkOf(g.commit).Limit(key.Lane)) {
			live[p], err = liveBytes(g.commit, key, p.GetFrom().Journal(), p.GetTo().Journal())
			if err != nil {
				return nil, 0, err
			}
			dead += p.GetBytes() - live[p]
			if live[p] > 0 || s.isOpen(e, p) || g.pinned[nameOf(p)] || e.isNeededToRewind(p) {
				kept = append(kept, p)
			} else {
				drop.packs, drop.dead = append(drop.packs, p), drop.dead+p.GetBytes()
			}
		}
		jobs = append(jobs, s.plan(kept, func(p *record.Pack) int64 { return live[p] }, g)...)
	}
	if g.effort == OutOfSpace { // Each job makes room for a larger one.
		slices.SortStableFunc(jobs, func(a, b job) int { return cmp.Compare(a.live, b.live) })
	}
	if len(drop.packs) > 0 { // Dead packs go first, since a merged pack may cover their addresses.
		jobs = slices.Insert(jobs, 0, drop)
	}
	return jobs, dead, nil
}

func liveBytes(commit *index.Snapshot, partition record.Partition, from, to journal.Addr) (total int64, err error) {
	err = commit.Live(partition, from, to, func(r journal.Range) error {
		total += r.Len
		return nil
	})
	return total, err
}

// plan finds the runs of neighbours that are worth rewriting.
func (s *Store) plan(t table, live func(*record.Pack) int64, g guide) (jobs []job) {
	e, effort, most := s.current.Load(), g.effort, s.jobLimit(g.effort)
	newestKey, wantsResident := e.keys.Newest(), s.wantsResident()
	due := func(p *record.Pack) bool {
		key := p.GetObject().GetKey()
		return float64(live(p)) < float64(effort)*float64(p.GetBytes()) ||
			!isResident(p) && key != newestKey && (key == 0 || effort == Thorough) ||
			isResident(p) && (!wantsResident || isRemnant(p, live(p))) ||
			slices.ContainsFunc(p.GetTenants(), e.lacksTenant)
	}
	var run table
	endRun := func() {
		// A small pack that outweighs all after it is left, or a trickle of writes would copy it again and again.
		for rest := sizeOf(run); len(run) > 0 && !due(run[0]) && 2*sizeOf(run[:1]) > rest; run = run[1:] {
			rest -= sizeOf(run[:1])
		}
		if len(run) >= smallRun || slices.ContainsFunc(run, due) {
			jobs = append(jobs, split(run, live, most)...)
		}
		run = nil
	}
	for _, p := range t {
		switch {
		case g.pinned[nameOf(p)], e.isNeededToRewind(p):
			endRun()
		case s.isOpen(e, p): // This frees nothing yet, and has a job to itself, since a flush may overtake that job.
			endRun()
			if effort == Thorough && due(p) {
				jobs = append(jobs, split(table{p}, live, most)...)
			}
		case s.isDamaged(nameOf(p)): // A damaged pack has a job to itself, since that job may fail.
			endRun()
			if effort == Thorough {
				jobs = append(jobs, split(table{p}, live, most)...)
			}
		case due(p) || s.isSmall(p):
			run = append(run, p)
		default:
			endRun()
		}
	}
	endRun()
	return jobs
}

// lacksTenant reports whether a tenant has been removed, whose bytes must then go whatever it costs.
func (e *bucketState) lacksTenant(id uint64) bool {
	return id != record.DefaultTenant && e.States[id] == ""
}

func (e *bucketState) lacks(p *record.Pack) bool {
	return nameOf(e.tables[p.Partition()].find(p.GetFrom().Journal())) != nameOf(p)
}

func sizeOf(t table) (total int64) {
	for _, p := range t {
		total += p.GetObject().GetSize()
	}
	return total
}

// isSmall reports whether a pack is under a quarter of each limit, so that a run of small packs always merges into
// fewer.
func (s *Store) isSmall(p *record.Pack) bool {
	full := s.opts.PackBytes
	return !isResident(p) &&
		p.GetObject().GetSize() < full/4 && p.GetBytes() < contentPerPack*full/4 && p.GetRanges() < maxRanges/4
}

// jobLimit bounds what a job writes before it frees anything. That matters most where there is little room. A job is
// also lost when its server stops or loses the lead, so routine ones grow only as earlier ones succeed.
func (s *Store) jobLimit(effort Effort) int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.opts.Cache == nil:
		return 2 * s.opts.PackBytes
	case effort == OutOfSpace:
		return s.opts.PackBytes / 2
	case effort == Routine:
		return min(s.opts.PackBytes+s.cleaner.copied, 8*s.opts.PackBytes)
	}
	return 8 * s.opts.PackBytes
}

// split cuts a run into jobs that each write at most so much, unless they are for one pack.
func split(run table, live func(*record.Pack) int64, most int64) (jobs []job) {
	size := most
	for _, p := range run {
		kept := int64(float64(p.GetObject().GetSize()) * float64(live(p)) / float64(p.GetBytes()))
		size += kept
		if size > most || len(jobs) == 0 {
			jobs, size = append(jobs, job{}), kept
		}
		j := &jobs[len(jobs)-1]
		j.packs, j.live, j.dead = append(j.packs, p), j.live+live(p), j.dead+p.GetBytes()-live(p)
	}
	return jobs
}

// errExtended ends a job whose open pack a flush has replaced meanwhile.
var errExtended = errors.New("a flush has extended the pack")

// rewrite runs a job, and adds its outcome to done.
func (s *Store) rewrite(ctx context.Context, commit *index.Snapshot, j job, done *Cleaned) (err error) {
	u := s.newUpload(ctx)
	defer func() { u.close(err == nil) }()
	var dropped []string
	for _, p := range j.packs {
		dropped, u.keepData = append(dropped, nameOf(p)), u.keepData || s.isCached(p.GetObject())
	}
	if j.live > 0 {
		for p, fetched := range s.rawPacks(ctx, j.packs, true) {
			read := s.salvagingReader(p, fetched)
			err = commit.Live(p.Partition(), p.GetFrom().Journal(), p.GetTo().Journal(), func(r journal.Range) error {
				return u.add(p.GetLane(), r, read)
			})
			if errors.Is(err, errs.ErrDamaged) {
				s.markDamaged(nameOf(p))
			}
			if err != nil {
				return err
			}
		}
	}
	if err := u.finish(); err != nil {
		return err
	}
	if err := s.holdReserve(ctx, u.packs); err != nil {
		return err
	}
	err = s.withHeadLocked(ctx, func(last *bucketState) error {
		if slices.ContainsFunc(j.packs, last.lacks) {
			return errExtended
		}
		return s.publishAfter(ctx, last, func(e *bucketState) { e.replace(dropped, u.packs) })
	})
	if err != nil {
		return err
	}
	s.mu.Lock()
	s.cleaner.copied += j.live
	s.mu.Unlock()
	done.Written += sizeOf(u.packs)
	for _, p := range j.packs {
		if end := p.GetResidence().GetEnd(); isResident(p) && end == s.segmentOf(end) {
			done.Released += p.GetBytes()
		}
	}
	return nil
}

// salvagingReader reads from a pack, or where that is damaged, from the journal or the cache. With no sound
// copy it fails, and the pack stays for its owner to restore. What the pack never held is left out again.
func (s *Store) salvagingReader(pack *record.Pack, m fetchedPack) func([]byte, journal.Addr) error {
	return func(p []byte, addr journal.Addr) error {
		if isResident(pack) { // There is no other copy.
			_, err := s.readResident(pack, p, addr)
			return err
		}
		err := m.err
		if err == nil {
			err = m.readAt(p, addr)
		}
		switch {
		case !errors.Is(err, errs.ErrDamaged):
			return err
		case s.opts.Local(pack.GetLane(), p, addr) == nil || s.ReadAt(pack.GetLane(), p, addr, false) == nil:
			return nil
		case errors.Is(err, ErrAbsent):
			return errSkip
		}
		return err
	}
}

// renewManifests writes a whole manifest, unless there is only one, and it is sound and under the newest key.
func (s *Store) renewManifests(ctx context.Context) error {
	e := s.current.Load()
	listed := e.head.GetManifests()
	if len(listed) == 0 || len(listed) == 1 && listed[0].GetKey() == e.keys.Newest() && !s.isDamaged(headName) {
		return nil
	}
	err := s.publish(ctx, func(e *bucketState) { e.base = nil })
	if err == nil {
		s.mu.Lock()
		delete(s.cleaner.damaged, headName)
		s.mu.Unlock()
	}
	return err
}
