package main

import "fmt"

// unit prints a measurement.
type unit func(float64) string

func ms(seconds float64) string      { return fmt.Sprintf("%.2f ms", seconds*1e3) }
func secs(seconds float64) string    { return fmt.Sprintf("%.2f s", seconds) }
func mib(bytes float64) string       { return fmt.Sprintf("%.0f MiB", bytes/(1<<20)) }
func kib(bytes float64) string       { return fmt.Sprintf("%.0f KiB", bytes/(1<<10)) }
func whole(n float64) string         { return fmt.Sprintf("%.0f", n) }
func mibPerSec(bytes float64) string { return mib(bytes) + "/s" }
func iops(n float64) string          { return fmt.Sprintf("%.0f IOPS", n) }
func perSec(n float64) string        { return whole(n) + "/s" }
func times(ratio float64) string     { return fmt.Sprintf("%.2fx", ratio) }

// figure is a measurement and, unless against is empty, its reference.
type figure struct {
	name      string
	unit      unit
	ours      float64
	against   string
	reference float64
}

func (f figure) print(result, target string, met bool) {
	reference := ""
	if f.against != "" {
		reference = f.against + ": " + f.unit(f.reference)
	}
	verdict := map[bool]string{true: "yes", false: "no"}[met]
	fmt.Printf("| %s | %s | %s | %s | %s | %s |\n", f.name, f.unit(f.ours), reference, result, target, verdict)
}

func (f figure) ratioAtMost(limit float64) {
	f.print(times(f.ours/f.reference), "≤ "+times(limit), f.ours <= limit*f.reference)
}

func (f figure) ratioAtLeast(limit float64) {
	f.print(times(f.ours/f.reference), "≥ "+times(limit), f.ours >= limit*f.reference)
}

// fasterBy is for times, of which less is better.
func (f figure) fasterBy(least float64) {
	f.print(times(f.reference/f.ours)+" faster", "≥ "+times(least), f.reference >= least*f.ours)
}

func (f figure) excessAtMost(limit float64) {
	f.print("+"+f.unit(f.ours-f.reference), "≤ +"+f.unit(limit), f.ours-f.reference <= limit)
}

func (f figure) atMost(limit float64) { f.print("", "≤ "+f.unit(limit), f.ours <= limit) }

// aside prints a figure that has no target.
func (f figure) aside() { fmt.Printf("| %s | %s |  |  |  |  |\n", f.name, f.unit(f.ours)) }

// compared is aside for a figure with a reference.
func (f figure) compared() {
	fmt.Printf("| %s | %s | %s: %s | %s |  |  |\n", f.name, f.unit(f.ours), f.against, f.unit(f.reference), times(f.ours/f.reference))
}
