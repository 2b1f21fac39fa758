package main

import (
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/xhit/go-str2duration/v2"

	"github.com/coppicefs/coppice/engine"
)

// size is a number of bytes as people type it. Every unit is a power of 1024, as in qemu-img and
// truncate, so 20G, 20 gb and 20GiB are the same.
type size int64

var sizePattern = regexp.MustCompile(`(?i)^\s*(\d+\.?\d*|\.\d+)[\s\pZ]*(?:([kmgtpe])i?)?b?\s*$`)

func (s *size) Set(text string) error {
	parts := sizePattern.FindStringSubmatch(text)
	if parts == nil {
		return fmt.Errorf("%q is not a size: write it like 512MiB, 20G or 1.5t", text)
	}
	if parts[2] != "" {
		parts[2] += "iB"
	}
	n, err := humanize.ParseBytes(parts[1] + parts[2])
	if err != nil || n > engine.MaxDiskSize {
		return fmt.Errorf("%q is too large: the limit is 1 EiB", text)
	}
	*s = size(n)
	return nil
}

func (s size) String() string {
	if s == 0 {
		return "0" // which help leaves out as a default
	}
	return humanize.IBytes(uint64(s))
}

func (*size) Type() string { return "size" }

// duration is a time as people type it, such as 90s, 1h30m or 7d.
type duration struct {
	time.Duration
	given bool
}

func (d *duration) Set(text string) (err error) {
	d.Duration, err = str2duration.ParseDuration(strings.ToLower(strings.Join(strings.Fields(text), "")))
	if d.given = true; err != nil || d.Duration < 0 {
		return fmt.Errorf("%q is not a length of time: write it like 0s, 90s, 12h or 7d", text)
	}
	return nil
}

func (d *duration) String() string {
	if d.Duration == 0 {
		return "0" // which help leaves out as a default
	}
	return str2duration.String(d.Duration)
}

func (*duration) Type() string { return "duration" }
