package main

import (
	"bufio"
	"fmt"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

// page writes a result for people to read, with its cells lined up in columns.
type page struct{ w *tabwriter.Writer }

func (p page) row(cells ...any) {
	text := make([]string, len(cells))
	for i, cell := range cells {
		text[i] = oneLine(fmt.Sprint(cell))
	}
	_, _ = fmt.Fprintln(p.w, strings.TrimRight(strings.Join(text, "\t"), "\t")) // Flush reports any error.
}

func (p page) linef(format string, args ...any) { p.row(fmt.Sprintf(format, args...)) }

// print writes a result to stdout, as JSON or for people.
func (a *app) print(value any, forPeople func(page)) error {
	if a.json {
		text, err := result.JSON(value)
		if err == nil {
			_, err = os.Stdout.Write(text)
		}
		return err
	}
	out := bufio.NewWriter(os.Stdout)
	p := page{tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
	forPeople(p)
	if err := p.w.Flush(); err != nil {
		return err
	}
	return out.Flush()
}

// oneLine escapes whatever in users' text would move a terminal's cursor or break a table.
func oneLine(text string) string {
	var b strings.Builder
	for len(text) > 0 {
		r, n := utf8.DecodeRuneInString(text)
		if unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r) || r == utf8.RuneError && n == 1 {
			b.WriteString(strings.Trim(strconv.Quote(text[:n]), `"`))
		} else {
			b.WriteString(text[:n])
		}
		text = text[n:]
	}
	return b.String()
}

// quotePath quotes a path, as git does, if it could be mistaken for another or if oneLine would change it.
func quotePath(path string) string {
	if oneLine(path) == path && !strings.ContainsAny(path, `"\`) && !strings.Contains(path, " -> ") &&
		strings.TrimSpace(path) == path {
		return path
	}
	quoted := []byte{'"'}
	for _, b := range []byte(path) {
		if i := strings.IndexByte("\"\\\n\t\r", b); i >= 0 {
			quoted = append(quoted, '\\', `"\ntr`[i])
		} else if b < ' ' || b > '~' {
			quoted = fmt.Appendf(quoted, `\%03o`, b)
		} else {
			quoted = append(quoted, b)
		}
	}
	return string(quoted) + `"`
}

// printable is like oneLine, for a message that may have several lines.
func printable(text string) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	for i, line := range lines {
		lines[i] = oneLine(strings.ReplaceAll(line, "\t", "  "))
	}
	return strings.Join(lines, "\n")
}

func bytesText(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }

func count[N int | int32 | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// durabilityText says where a disk or a checkpoint is durable.
func durabilityText(inBucket bool) string {
	if inBucket {
		return "bucket"
	}
	return "local"
}

// inTenant names a disk or a checkpoint where several tenants' may appear.
func inTenant(tenant, ref string) string {
	if tenant == engine.DefaultTenant || tenant == "" {
		return ref
	}
	return tenant + "/" + ref
}

// either returns yes if a condition holds, and otherwise no.
func either(condition bool, yes, no string) string {
	if condition {
		return yes
	}
	return no
}

func orDash(text string) string {
	if text == "" {
		return "-"
	}
	return text
}

// progress returns a progress bar for bytes, which shows only on a terminal. The total is -1 if it is not known.
func progress(activity string, total int64) *progressbar.ProgressBar {
	if total == 0 {
		total = -1
	}
	return progressbar.NewOptions64(total,
		progressbar.OptionSetDescription(activity), progressbar.OptionSetWriter(os.Stderr),
		progressbar.OptionSetVisibility(term.IsTerminal(int(os.Stderr.Fd()))),
		progressbar.OptionShowBytes(true), progressbar.OptionUseIECUnits(true), progressbar.OptionShowCount(),
		progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionClearOnFinish())
}

// spin shows on a terminal that work is going on, until stop is called.
func spin(activity string) (stop func()) {
	spinner := progressbar.NewOptions(-1,
		progressbar.OptionSetDescription(activity), progressbar.OptionSetWriter(os.Stderr),
		progressbar.OptionSetVisibility(term.IsTerminal(int(os.Stderr.Fd()))), progressbar.OptionClearOnFinish())
	_ = spinner.RenderBlank()
	return func() { _ = spinner.Finish() }
}

func warn(err error) { fmt.Fprintln(os.Stderr, "coppice: skipped:", printable(err.Error())) }
