package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// report holds the results of the whole run, and is saved as results.json.
var report results

type results struct {
	Version string `json:"version"`
	Kernel  string `json:"kernel"`
	CPUs    int    `json:"cpus"`
	// FileSystem is the type of the file system that holds the data.
	FileSystem string `json:"file_system"`
	Rounds     int    `json:"rounds"`
	Scale      int64  `json:"scale"`
	// Absent are the programs that were wanted and are not on PATH, and the guest if there is none.
	Absent  []string `json:"absent"`
	Figures []row    `json:"figures"`

	suite string
}

type row struct {
	Suite     string   `json:"suite"`
	Name      string   `json:"name"`
	Unit      string   `json:"unit"`
	Ours      *summary `json:"coppice"`
	Reference *summary `json:"reference,omitempty"`
	Result    string   `json:"result,omitempty"`
	Target    string   `json:"target,omitempty"`
	Met       *bool    `json:"met,omitempty"`

	unit unit
}

// summary has the median and the quartiles. With three samples, those are the least and the greatest. A program that is
// not installed has no samples.
type summary struct {
	Name    string  `json:"name"`
	Median  float64 `json:"median"`
	Low     float64 `json:"lower_quartile"`
	High    float64 `json:"upper_quartile"`
	Samples int     `json:"samples"`
}

func summarize(name string, s samples) *summary {
	return &summary{name, s.median(), s.quantile(0.25), s.quantile(0.75), len(s)}
}

func (s *summary) median() float64 {
	if s == nil {
		return 0
	}
	return s.Median
}

// show gives the spread as half of the distance between the quartiles.
func (s *summary) show(u unit) string {
	if s.Samples == 0 {
		return "absent"
	}
	if s.Samples == 1 || s.Median == 0 {
		return u.show(s.Median)
	}
	return fmt.Sprintf("%s ±%.0f%%", u.show(s.Median), 50*(s.High-s.Low)/s.Median)
}

const tableHead = "| Figure | Coppice | Reference | Result | Target | Met |\n|---|---|---|---|---|---|\n"

func (r row) String() string {
	var reference, met string
	if r.Reference != nil {
		reference = r.Reference.Name + ": " + r.Reference.show(r.unit)
	}
	if r.Met != nil {
		met = "no"
		if *r.Met {
			met = "yes"
		}
	}
	return fmt.Sprintf("| %s | %s | %s | %s | %s | %s |\n",
		r.Name, r.Ours.show(r.unit), reference, r.Result, r.Target, met)
}

func (all *results) begin() error {
	var kernel unix.Utsname
	version, err := exec.Command(*binary, "--version").Output()
	if err = errors.Join(err, unix.Uname(&kernel)); err != nil {
		return err
	}
	fileSystem, err := fileSystemOf(*parent)
	if err != nil {
		return err
	}
	if fileSystem == "tmpfs" {
		return fmt.Errorf("%s is on tmpfs, where a sync costs nothing; give -dir a directory on a disk", *parent)
	}
	*all = results{
		Version:    strings.TrimSpace(string(version)),
		Kernel:     unix.ByteSliceToString(kernel.Release[:]),
		CPUs:       runtime.NumCPU(),
		FileSystem: fileSystem,
		Rounds:     *rounds,
		Scale:      *scale,
		Absent:     []string{},
	}
	fmt.Print(tableHead)
	return os.MkdirAll(*outDir, 0o755)
}

func fileSystemOf(dir string) (string, error) {
	var stat unix.Stat_t
	if err := unix.Stat(dir, &stat); err != nil {
		return "", fmt.Errorf("%s: %w", dir, err)
	}
	mounts, err := mountinfo.GetMounts(nil)
	for _, m := range mounts {
		if m.Major == int(unix.Major(stat.Dev)) && m.Minor == int(unix.Minor(stat.Dev)) {
			return m.FSType, nil
		}
	}
	return "file system", err // A btrfs subvolume has a device number of its own.
}

func (all *results) add(r row) {
	r.Suite = all.suite
	all.Figures = append(all.Figures, r)
	fmt.Print(r)
}

// installed reports whether a program is on PATH, and notes a missing one in the report.
func installed(program string) bool {
	_, err := exec.LookPath(program)
	if err != nil {
		report.leaveOut(program)
	}
	return err == nil
}

func (all *results) leaveOut(what string) {
	if !slices.Contains(all.Absent, what) {
		all.Absent = append(all.Absent, what)
	}
}

func (all *results) write() error {
	var table, note strings.Builder
	for _, r := range all.Figures {
		table.WriteString(r.String())
	}
	fmt.Fprintf(&note, "\nThis is %s, on Linux %s with %d CPUs and %s, at scale %d.\n",
		all.Version, all.Kernel, all.CPUs, hostFS(), all.Scale)
	if len(all.Absent) > 0 {
		fmt.Fprintf(&note, "Left out, since they were not found: %s.\n", strings.Join(all.Absent, ", "))
	}
	fmt.Printf("%sThe table, its JSON and its chart are in %s.\n", &note, *outDir)
	text, jsonErr := json.MarshalIndent(all, "", "  ")
	picture, chartErr := chart(all.Figures)
	save := func(name string, content []byte) error {
		return os.WriteFile(filepath.Join(*outDir, name), content, 0o644)
	}
	// Each file is saved even if another cannot be, since a run takes long to repeat.
	tableErr := save("results.md", []byte(tableHead+table.String()+note.String()))
	if jsonErr == nil {
		jsonErr = save("results.json", text)
	}
	if chartErr == nil {
		chartErr = save("results.svg", picture)
	}
	return errors.Join(tableErr, jsonErr, chartErr)
}
