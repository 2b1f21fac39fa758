package engine

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// undoModel follows removals and restores. Each state is the content of one file, and there are few names, so they
// clash often.
type undoModel struct {
	*fixture
	rng      *rand.Rand
	live     map[string]*modelDisk
	trash    []modelDeletion // in the order of deletion
	contents int
}

type modelDisk struct {
	content     string
	checkpoints map[string]string
}

// modelDeletion is a disk, or with a checkpoint's name in its ref, that checkpoint of the disk and its content.
type modelDeletion struct {
	ref     Ref
	disk    *modelDisk
	content string
}

func TestRandomRemovalsAndRestoresMatchAModel(t *testing.T) {
	for seed := range uint64(8) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			// Until a take-over.
			ahead := func(o *Options) { o.now = func() time.Time { return time.Now().Add(time.Hour) } }
			m := &undoModel{fixture: newFixture(t, remote, ahead), rng: rand.New(rand.NewPCG(seed, 0))}
			m.live = map[string]*modelDisk{}
			for range 200 {
				m.step()
				m.compare()
			}
			require.Empty(t, m.damage())
			for name := range m.live {
				m.delete(name)
			}
			m.gc()
			require.Zero(t, m.liveBytes())
			require.Equal(t, 1, m.catalog.Len())
		})
	}
}

func (m *undoModel) step() {
	ref := Ref{Disk: pickOf(m.rng, []string{"a", "b"}), Checkpoint: pickOf(m.rng, []string{"", "c", "d"})}
	switch choice := m.rng.IntN(40); {
	case choice < 14:
		m.add(ref)
	case choice < 24:
		m.remove(ref, choice == 14)
	case choice < 34:
		m.bringBack(ref)
	case choice < 36:
		require.NoError(m.t, m.store.Maintain())
	case choice < 38:
		m.crash()
	case choice == 38:
		must(m.GC(m.t.Context(), GCOptions{}))
	default:
		m.mustFlush()
		m.fixture = m.beside(takeOver)
	}
}

func (m *undoModel) has(ref Ref) bool {
	d := m.live[ref.Disk]
	return d != nil && (ref.Checkpoint == "" || d.checkpoints[ref.Checkpoint] != "")
}

// add writes a disk, which it makes if need be, and then makes the checkpoint unless that exists.
func (m *undoModel) add(ref Ref) {
	if m.live[ref.Disk] == nil {
		must(m.Create(m.t.Context(), ref.Disk, CreateOptions{}))
		m.live[ref.Disk] = &modelDisk{checkpoints: map[string]string{}}
	}
	m.contents++
	d := m.live[ref.Disk]
	d.content = fmt.Sprintf("%5000d", m.contents)
	must(putObject(m.objects(ref.Disk), "file", d.content))
	if !m.has(ref) {
		m.checkpoint(ref.String())
		d.checkpoints[ref.Checkpoint] = d.content
	}
}

// lastDeleted returns an index of the trash, or -1.
func (m *undoModel) lastDeleted(ref Ref) int {
	for i, deletion := range slices.Backward(m.trash) {
		if deletion.ref == ref && (ref.Checkpoint == "" || deletion.disk == m.live[ref.Disk]) {
			return i
		}
	}
	return -1
}

func (m *undoModel) remove(ref Ref, purge bool) {
	err := m.Remove(m.t.Context(), ref, RemoveOptions{Purge: purge})
	if i := m.lastDeleted(ref); !m.has(ref) && purge && i >= 0 {
		require.NoError(m.t, err)
		m.trash = slices.Delete(m.trash, i, i+1)
		return
	}
	if !m.has(ref) {
		require.ErrorIs(m.t, err, ErrNotFound)
		return
	}
	require.NoError(m.t, err)
	d := m.live[ref.Disk]
	if !purge {
		m.trash = append(m.trash, modelDeletion{ref, d, d.checkpoints[ref.Checkpoint]})
	}
	delete(d.checkpoints, ref.Checkpoint)
	if ref.Checkpoint == "" {
		delete(m.live, ref.Disk)
	}
}

func (m *undoModel) bringBack(ref Ref) {
	err, i := m.Restore(m.t.Context(), ref, RestoreOptions{}), m.lastDeleted(ref)
	if i < 0 {
		require.ErrorIs(m.t, err, ErrNotFound)
		return
	}
	if m.has(ref) {
		require.ErrorIs(m.t, err, ErrExists)
		return
	}
	require.NoError(m.t, err)
	m.live[ref.Disk] = m.trash[i].disk
	if ref.Checkpoint != "" {
		m.trash[i].disk.checkpoints[ref.Checkpoint] = m.trash[i].content
	}
	m.trash = slices.Delete(m.trash, i, i+1)
}

func (m *undoModel) compare() {
	var disks, checkpoints []string
	for _, deletion := range m.trash {
		if deletion.ref.Checkpoint == "" {
			disks = append(disks, deletion.ref.String())
		} else if deletion.disk == m.live[deletion.ref.Disk] {
			checkpoints = append(checkpoints, deletion.ref.String())
		}
	}
	require.Equal(m.t, append(disks, checkpoints...), m.deleted(m.Access))
	require.Len(m.t, must(m.Disks(m.t.Context())), len(m.live))
	for name, d := range m.live {
		got := map[string]string{}
		for _, c := range must(m.Checkpoints(m.t.Context(), name)) {
			got[c.Ref.Checkpoint] = getObject(m.objects(c.Ref.String()), "file", "")
		}
		require.True(m.t, maps.Equal(d.checkpoints, got), "the checkpoints of %s differ", name)
		require.True(m.t, d.content == getObject(m.objects(name), "file", ""), "%s differs", name)
	}
}
