package main

import "fmt"

// unit says what a measurement is, and how people read it.
type unit struct {
	name         string
	format       string
	scale        float64
	moreIsBetter bool
}

var (
	secs       = unit{"seconds", "%.2f s", 1, false}
	ms         = unit{"seconds", "%.2f ms", 1e3, false}
	µs         = unit{"seconds", "%.2f µs", 1e6, false}
	mib        = unit{"bytes", "%.0f MiB", 1.0 / (1 << 20), false}
	kib        = unit{"bytes", "%.0f KiB", 1.0 / (1 << 10), false}
	plainBytes = unit{"bytes", "%.0f B", 1, false}
	plainCount = unit{"count", "%.0f", 1, false}
	mibPerSec  = unit{"bytes_per_second", "%.0f MiB/s", 1.0 / (1 << 20), true}
	perSec     = unit{"per_second", "%.0f/s", 1, true}
)

func (u unit) show(value float64) string { return fmt.Sprintf(u.format, value*u.scale) }

func times(ratio float64) string { return fmt.Sprintf("%.2fx", ratio) }

// figure is a measurement and, unless against is empty, its reference. The reference has no samples if it is a program
// that is not installed.
type figure struct {
	name      string
	unit      unit
	ours      samples
	against   string
	reference samples
}

// judge reports a figure. The verdict function is given the medians, and returns the result in words.
func (f figure) judge(target string, verdict func(ours, reference float64) (result string, met bool)) {
	r := row{Name: f.name, Unit: f.unit.name, Ours: summarize(coppiceName, f.ours), Target: target, unit: f.unit}
	if f.against != "" && len(f.reference) == 0 {
		r.Reference = &summary{Name: f.against}
		report.add(r)
		return
	}
	if f.against != "" {
		r.Reference = summarize(f.against, f.reference)
	}
	var met bool
	r.Result, met = verdict(r.Ours.Median, r.Reference.median())
	if target != "" {
		r.Met = &met
	}
	report.add(r)
}

func (f figure) ratioAtMost(limit float64) {
	f.judge("≤ "+times(limit), func(ours, reference float64) (string, bool) {
		return times(ours / reference), ours <= limit*reference
	})
}

func (f figure) ratioAtLeast(limit float64) {
	f.judge("≥ "+times(limit), func(ours, reference float64) (string, bool) {
		return times(ours / reference), ours >= limit*reference
	})
}

// fasterBy requires the reference's time to be at least so many times Coppice's.
func (f figure) fasterBy(least float64) {
	f.judge("≥ "+times(least), func(ours, reference float64) (string, bool) {
		return times(reference/ours) + " faster", reference >= least*ours
	})
}

func (f figure) excessAtMost(limit float64) {
	f.judge("≤ +"+f.unit.show(limit), func(ours, reference float64) (string, bool) {
		sign := ""
		if ours >= reference {
			sign = "+"
		}
		return sign + f.unit.show(ours-reference), ours-reference <= limit
	})
}

func (f figure) atMost(limit float64) {
	f.judge("≤ "+f.unit.show(limit), func(ours, _ float64) (string, bool) { return "", ours <= limit })
}

// withoutTarget reports a figure that has no target.
func (f figure) withoutTarget() {
	f.judge("", func(ours, reference float64) (string, bool) {
		if f.against == "" {
			return "", false
		}
		return times(ours / reference), false
	})
}
