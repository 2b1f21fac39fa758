package index

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/cockroachdb/pebble/v2"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/disk/wire"
)

// Counts of data are kept for ranges, since a branch may overwrite 4 KiB of a shared megabyte. The address
// space is cut into windows, so that one lookup finds a byte's count and one small write changes
// it. A window with no counted bytes has no key. Otherwise its value is varints:
//
//	runs = ( gap length count account )+      gap is from the end of the run before
const windowSize = 64 << 10

// window identifies one home's part of a window. The keys of one home sort together, so that flushing or cleaning a
// tenant's own bucket reads no other tenant's counts.
type window struct {
	home  journal.Home
	start journal.Addr
}

func windowOf(home journal.Home, a journal.Addr) window {
	return window{home, journal.Addr{Epoch: a.Epoch, Offset: a.Offset - a.Offset%windowSize}}
}

func (w window) key() []byte {
	return newKey(windowPrefix, uint64(w.home), uint64(w.start.Epoch), uint64(w.start.Offset))
}

// run is a range of bytes in a window that all have the same count, or the same change to their count.
type run struct {
	from, to int64
	count    int64
	account  journal.Account
}

type runs []run

func (rs runs) encode() []byte {
	buf := make([]byte, 0, 8*len(rs))
	var end int64
	for _, r := range rs {
		buf = wire.AppendSize(wire.AppendSize(wire.AppendSize(buf, r.from-end), r.to-r.from), r.count)
		buf, end = binary.AppendUvarint(buf, uint64(r.account)), r.to
	}
	return buf
}

// CheckRuns reports whether b is a well-formed window.
func CheckRuns(b []byte) error {
	_, err := decodeRuns(b)
	return err
}

func decodeRuns(b []byte) (runs, error) {
	rs := make(runs, 0, len(b)/4)
	var end int64
	in := wire.NewReader(b)
	for in.More() {
		from := end + in.Size(windowSize-end)
		end = from + in.Size(windowSize-from)
		count := in.Size(math.MaxInt32)
		in.Require(from < end && count > 0)
		rs = append(rs, run{from, end, count, journal.Account(in.Uint())})
	}
	if err := in.Finish("a window of counts"); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	return rs, nil
}

func readWindow(db pebble.Reader, w window) (rs runs, err error) {
	err = get(db, w.key(), func(b []byte) (err error) {
		rs, err = decodeRuns(b)
		return err
	})
	return rs, err
}

// sum adds runs that may overlap. It reports false if a count falls below zero.
func sum(parts runs) (runs, bool) {
	type step struct {
		at, by int64
		opens  *run
	}
	steps := make([]step, 0, 2*len(parts))
	for i, r := range parts {
		steps = append(steps, step{r.from, r.count, &parts[i]}, step{r.to, -r.count, nil})
	}
	slices.SortFunc(steps, func(a, b step) int { return cmp.Compare(a.at, b.at) })

	total := make(runs, 0, len(parts))
	var count, from int64
	var account journal.Account // Runs that overlap have the same account.
	for _, s := range steps {
		switch last := len(total) - 1; {
		case s.at == from || count == 0:
		case count < 0:
			return nil, false
		case last >= 0 && total[last].to == from && total[last].count == count && total[last].account == account:
			total[last].to = s.at
		default:
			total = append(total, run{from, s.at, count, account})
		}
		count, from = count+s.by, s.at
		if s.opens != nil {
			account = s.opens.account
		}
	}
	return total, true
}

func eachRun(db pebble.Reader, windows span, visit func(r journal.Range, references int64) error) error {
	return each(db, windows, func(key, value []byte) error {
		start := journal.Range{Addr: addrAt(key, 1)}
		rs, err := decodeRuns(value)
		for i := 0; i < len(rs) && err == nil; i++ {
			start.Account = rs[i].account
			err = visit(start.Slice(rs[i].from, rs[i].to-rs[i].from), rs[i].count)
		}
		return err
	})
}
