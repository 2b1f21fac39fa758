package main

import (
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/xhit/go-str2duration/v2"

	"github.com/coppicefs/coppice/engine"
)

// size is a number of bytes as people type it. Every unit is a power of 1024, as in qemu-img and
// truncate, so 20G, 20 gb and 20GiB are the same.
type size int64

const numberPattern = `(\d+\.?\d*|\.\d+)`

var sizePattern = regexp.MustCompile(`(?i)^` + numberPattern +
	` ?([kmgtpe]i?|kilo|mega|giga|tera|peta|exa|kibi|mebi|gibi|tebi|pebi|exbi)?(?:b|bytes?)?$`)

// singleSpaced trims text, and replaces each run of any kind of white space with one space.
func singleSpaced(text string) string { return strings.Join(strings.Fields(text), " ") }

func (s *size) Set(text string) error {
	parts := sizePattern.FindStringSubmatch(singleSpaced(text))
	if parts == nil {
		return fmt.Errorf("%q is not a size: write it like 512MiB, 20G or 1.5t, with no comma", text)
	}
	number, unit := parts[1], parts[2]
	if unit != "" {
		unit = unit[:1] + "iB"
	} else if strings.Contains(number, ".") {
		// Rounding 0.5 down would give zero, which removes a limit.
		return fmt.Errorf("%q is not a whole number of bytes: add a unit, as in %sG", text, number)
	}
	n, err := humanize.ParseBytes(number + unit)
	if err != nil || n > engine.MaxDiskSize {
		return fmt.Errorf("%q is too large: the limit is 1 EiB", text)
	}
	*s = size(n)
	return nil
}

func (s size) String() string {
	if s == 0 {
		return "0" // The help omits a default of "0".
	}
	return humanize.IBytes(uint64(s))
}

func (*size) Type() string { return "size" }

// optionalSize is a size whose default is not a constant, so that zero must not be taken for it.
type optionalSize struct {
	size
	given bool
}

func (s *optionalSize) Set(text string) error {
	s.given = true
	return s.size.Set(text)
}

// duration is a length of time as people type it, such as 90s, 1h30m, 30 days or 1mo. The Python package
// reads the same forms, and both are tested against sdk/python/tests/durations.json.
type duration struct {
	time.Duration
	given bool
}

const (
	day   = 24 * time.Hour
	month = 30 * day
	year  = 365 * day
)

// timeUnits lists the spellings of each unit.
var timeUnits = map[time.Duration][]string{
	time.Nanosecond:  {"ns"},
	time.Microsecond: {"us", "µs", "μs"},
	time.Millisecond: {"ms", "msec", "millisecond", "milliseconds"},
	time.Second:      {"s", "sec", "secs", "second", "seconds"},
	time.Minute:      {"m", "min", "mins", "minute", "minutes"},
	time.Hour:        {"h", "hr", "hrs", "hour", "hours"},
	day:              {"d", "day", "days"},
	7 * day:          {"w", "wk", "wks", "week", "weeks"},
	month:            {"mo", "mos", "month", "months"},
	year:             {"y", "yr", "yrs", "year", "years"},
}

// durationTerm matches one number with its unit, and whatever separates it from the next.
var durationTerm = regexp.MustCompile(`^` + numberPattern + ` ?(\pL+)(?:,? and |, ?| )?`)

func (d *duration) Set(text string) (err error) {
	d.Duration, err = parseDuration(text)
	d.given = true
	return err
}

func parseDuration(text string) (time.Duration, error) {
	rest := strings.TrimPrefix(singleSpaced(text), "+")
	if rest == "0" {
		return 0, nil
	}
	nanoseconds := new(big.Rat)
	var previous time.Duration
	for rest != "" || previous == 0 {
		term := durationTerm.FindStringSubmatch(rest)
		if term == nil || timeUnit(term[2]) == 0 {
			return 0, fmt.Errorf("%q is not a length of time: write it like 90s, 12h, 30 days, 1mo or 1y", text)
		}
		number, spelling := term[1], term[2]
		if mayMeanMonths(spelling, previous) {
			return 0, fmt.Errorf("%q is ambiguous: write %smin for minutes, or %smo for months", text, number, number)
		}
		rest, previous = rest[len(term[0]):], timeUnit(spelling)
		count, _ := new(big.Rat).SetString(number) // The pattern admits only decimal numbers.
		nanoseconds.Add(nanoseconds, count.Mul(count, big.NewRat(int64(previous), 1)))
	}
	whole := new(big.Int).Quo(nanoseconds.Num(), nanoseconds.Denom())
	if !whole.IsInt64() {
		return 0, fmt.Errorf("%q is too long: the limit is 292 years", text)
	}
	return time.Duration(whole.Int64()), nil
}

// timeUnit returns the unit that a spelling names, or zero if it names none.
func timeUnit(spelling string) time.Duration {
	for unit, spellings := range timeUnits {
		if slices.Contains(spellings, strings.ToLower(spelling)) {
			return unit
		}
	}
	return 0
}

// mayMeanMonths reports whether a spelling of minutes could be meant as months, given the unit before it.
// That is so in 1M, as systemd and rclone read it, and in 1y6m, but not in 1H30M.
func mayMeanMonths(spelling string, previous time.Duration) bool {
	return spelling == "M" && previous != time.Hour || spelling == "m" && previous == year
}

func (d *duration) String() string {
	if d.Duration == 0 {
		return "0" // The help omits a default of "0".
	}
	return str2duration.String(d.Duration)
}

func (*duration) Type() string { return "duration" }

func secondsText(seconds float64) string {
	return (&duration{Duration: time.Duration(seconds * float64(time.Second))}).String()
}
