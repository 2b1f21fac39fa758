package lease

import (
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// Each start gives a lease a whole vfs.LeaseTime. If starts came faster than that, a dead client would keep its locks,
// its disk and the disk's deleted files for ever. So a lease also ends once its client's absences add up.

// isOverdue reports whether the client has stayed away for too long, over several starts. It needs the volume's lock
// and the barrier.
func (l *lease) isOverdue() bool {
	return l.table.manager.Catalog.IsOverdue(l.stored.GetTerms().GetAbsence())
}

// beginAbsence records that the client has not come back, unless that is on record. It needs the volume locked for
// writing and the exclusive barrier, as does endAbsence.
func (l *lease) beginAbsence() error {
	absence := l.table.manager.Catalog.NewAbsence(l.stored.GetTerms().GetAbsence())
	if absence == nil {
		return nil
	}
	return l.setAbsence(absence)
}

// endAbsence records that the client has come back.
func (l *lease) endAbsence() error {
	if l.stored.GetTerms().GetAbsence() != nil {
		if err := l.setAbsence(nil); err != nil {
			return err
		}
	}
	l.awaited = false
	return nil
}

func (l *lease) setAbsence(absence *record.Absence) error {
	terms := proto.CloneOf(l.stored.GetTerms())
	terms.Absence = absence
	place, err := l.table.change(&record.LeaseChange{Puts: []*record.Lease{{Id: l.id, Terms: terms}}})
	l.lastWrite.Store(max(place, l.lastWrite.Load()))
	return err
}
