package volume

import (
	"cmp"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// One step of a scan ends once it has looked at so many nodes, or has found so many bytes to join.
const (
	scanStepNodes = 256
	scanStepBytes = 1 << 20
)

// fragmentScan is one step through a committed tree, in search of fragments that only this tree refers to. It takes no
// lock.
type fragmentScan struct {
	counts  *index.Snapshot
	account journal.Account // Another account's bytes would start to count against this one's quota if they moved.
	since   journal.Addr    // Older nodes are skipped. No node is older than anything below it.
	settled journal.Addr    // Newer data is left alone, since it is likely to be overwritten again.

	found   []filesys.Fragments
	next    []byte // the key at which the next step starts, or nil at the end of the tree
	skipped bool   // Something was shared, or could not be read.

	pending filesys.Fragments
	nodes   int
	bytes   int64
	err     error
}

func (s *fragmentScan) run(trees *tree.Store, disk uint64, from []byte) error {
	root, err := s.counts.Root(disk)
	if err != nil {
		return err
	}
	trees.Walk(tree.StoredRef(root, 0), tree.Walker{
		From: from, Background: true, Enter: s.enter, Item: s.visit,
		Unreadable: func([]byte, error) { s.skipped = true },
	})
	s.finishPending()
	return s.err
}

func (s *fragmentScan) enter(node journal.Range, minKey []byte) bool {
	if s.next != nil || s.err != nil || node.Compare(s.since) < 0 {
		return false
	}
	s.nodes++
	if s.nodes > scanStepNodes {
		s.next = minKey
		return false
	}
	return s.isUnshared(s.counts.NodeHasOneReference(node.Addr))
}

func (s *fragmentScan) visit(item tree.Item) {
	e, isFragment := filesys.AsFragment(item)
	if s.next != nil || !isFragment || e.Data.Account != s.account || e.Data.Compare(s.settled) >= 0 {
		return
	}
	if ino := filesys.Owner(item.Key); !s.pending.Accepts(ino, e) {
		s.finishPending()
		s.pending.Ino = ino
	}
	if s.bytes >= scanStepBytes {
		s.next = item.Key
		return
	}
	s.pending.Extents = append(s.pending.Extents, e)
}

// finishPending keeps what is worth joining between the shared ones of the pending fragments. Their counts are looked
// up only now, since most files have too few fragments for it to matter.
func (s *fragmentScan) finishPending() {
	if s.pending.WorthJoining() {
		unshared := filesys.Fragments{Ino: s.pending.Ino}
		for _, e := range s.pending.Extents {
			if s.isUnshared(s.counts.DataHasOneReference(e.Data)) {
				unshared.Extents = append(unshared.Extents, e)
			} else {
				s.keep(unshared)
				unshared.Extents = nil
			}
		}
		s.keep(unshared)
	}
	s.pending.Extents = s.pending.Extents[:0]
}

func (s *fragmentScan) keep(f filesys.Fragments) {
	if f.WorthJoining() {
		s.found = append(s.found, f)
		s.bytes += f.Len()
	}
}

// isUnshared takes the result of a look-up in the index, and notes it.
func (s *fragmentScan) isUnshared(oneReference bool, err error) bool {
	s.err = cmp.Or(s.err, err)
	s.skipped = s.skipped || !oneReference
	return oneReference
}
