package index

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/cockroachdb/pebble/v2"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/wire"
)

// Counts of data are kept for ranges, since a branch may overwrite 4 KiB of a shared megabyte. The address
// space is cut into windows, so that one lookup finds a byte's count and one small write changes
// it. A window with no counted bytes has no key. Otherwise its value is varints:
//
//	runs = ( gap length count )+      gap is from the end of the run before
const windowSize = 64 << 10

func windowOf(a journal.Addr) journal.Addr {
	return journal.Addr{Epoch: a.Epoch, Offset: a.Offset - a.Offset%windowSize}
}

// run is bytes of a window that share a count, or a change to it.
type run struct {
	from, to int64
	count    int64
}

type runs []run

func (rs runs) encode() (buf []byte) {
	var end int64
	for _, r := range rs {
		buf = wire.AppendSize(wire.AppendSize(wire.AppendSize(buf, r.from-end), r.to-r.from), r.count)
		end = r.to
	}
	return buf
}

// CheckRuns reports whether b is a well-formed window.
func CheckRuns(b []byte) error {
	_, err := decodeRuns(b)
	return err
}

func decodeRuns(b []byte) (runs, error) {
	var rs runs
	var end int64
	in := wire.NewReader(b)
	for in.More() {
		from := end + in.Size(windowSize-end)
		end = from + in.Size(windowSize-from)
		count := in.Size(math.MaxInt32)
		in.Require(from < end && count > 0)
		rs = append(rs, run{from, end, count})
	}
	if err := in.Finish("a window of counts"); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	return rs, nil
}

func readWindow(db pebble.Reader, start journal.Addr) (rs runs, err error) {
	err = get(db, addrKey(windowPrefix, start), func(b []byte) (err error) {
		rs, err = decodeRuns(b)
		return err
	})
	return rs, err
}

func (rs runs) liveBytes() (total int64) {
	for _, r := range rs {
		total += r.to - r.from
	}
	return total
}

// sum adds runs that may overlap. It reports false if a count falls below zero.
func sum(parts runs) (runs, bool) {
	type step struct{ at, by int64 }
	steps := make([]step, 0, 2*len(parts))
	for _, r := range parts {
		steps = append(steps, step{r.from, r.count}, step{r.to, -r.count})
	}
	slices.SortFunc(steps, func(a, b step) int { return cmp.Compare(a.at, b.at) })

	var total runs
	var count, from int64
	for _, s := range steps {
		switch last := len(total) - 1; {
		case s.at == from || count == 0:
		case count < 0:
			return nil, false
		case last >= 0 && total[last].to == from && total[last].count == count:
			total[last].to = s.at
		default:
			total = append(total, run{from, s.at, count})
		}
		count, from = count+s.by, s.at
	}
	return total, true
}
