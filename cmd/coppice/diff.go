package main

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) diff() *cobra.Command {
	request := &coppicev1.DiffRequest{}
	cmd := &cobra.Command{
		Use:   "diff REF REF [PATH...]",
		Short: "Show what changed from one state to another",
		Long: `Lists the paths that were added, removed, modified or renamed from the first REF to the second, or for
block disks the ranges that were written. The time that it takes depends on how much changed, not on
how much the disks hold. A path with special characters is quoted, as in C.

Each PATH starts at the disk's root, and limits the diff to what is there. The packages that pip, npm or
dpkg have added, removed or changed are named at the end.`,
		Example: "  coppice diff work@tests-pass work\n  coppice diff work attempt-3 --stat --gitignore\n" +
			"  coppice diff work attempt-3 src tests\n  coppice diff work attempt-3 --by-dir\n" +
			"  coppice diff work@c7 work --patch | git apply",
		RunE: func(cmd *cobra.Command, args []string) error {
			request.From, request.To = args[0], args[1]
			for _, path := range args[2:] {
				request.Paths = append(request.Paths, []byte(pathOnDisk(path)))
			}
			switch {
			case request.GetByDirectory() < 0 || request.GetLimit() < 0:
				return usagef("--by-dir and --limit must not be negative")
			case request.GetByDirectory() > 0 && request.GetPatch():
				return usagef("--by-dir counts paths, and --patch shows their lines; pass only one of them")
			}
			if !a.json {
				request.Binary = !term.IsTerminal(int(os.Stdout.Fd()))
				return a.printDiff(cmd.Context(), request)
			}
			return a.printDiffJSON(cmd.Context(), request)
		},
	}
	cmd.Flags().BoolVar(&request.Stat, "stat", false, "show how much each path changed, and the totals")
	cmd.Flags().BoolVarP(&request.Patch, "patch", "p", false, "show the changes as a patch for 'git apply'")
	cmd.Flags().BoolVar(&request.Gitignore, "gitignore", false, "leave out .git, and what git ignores")
	cmd.Flags().Int32Var(&request.ByDirectory, "by-dir", 0, "only count the changes in each directory at this `depth`")
	cmd.Flags().Lookup("by-dir").NoOptDefVal = "1"
	cmd.Flags().Int32Var(&request.Limit, "limit", 0, "show at most `N` changes, and the cursor of the rest")
	cmd.Flags().StringVar(&request.Cursor, "cursor", "", "go on from the `cursor` that --limit gave")
	return a.takes(cmd, refArg, refArg, pathArg)
}

// pathOnDisk takes the mount point from the start of an absolute path into a mount. It leaves any other path as it is.
func pathOnDisk(path string) string {
	if !filepath.IsAbs(path) {
		return path
	}
	mount, _ := mountpoint.Holding(filepath.Clean(path)) // Without a mount table, the path starts at the disk's root.
	if mount == nil || mount.FSType != "fuse."+mountpoint.Subtype {
		return path
	}
	return "." + strings.TrimPrefix(filepath.Clean(path), mount.Mountpoint)
}

// streamDiff passes each part of a diff to take, until take returns false.
func (a *app) streamDiff(
	ctx context.Context, request *coppicev1.DiffRequest, take func(*coppicev1.DiffResponse) bool,
) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := a.client.Diff(ctx, request)
	if err != nil {
		return err
	}
	for stream.Receive() && take(stream.Msg()) {
	}
	return stream.Err()
}

func (a *app) printDiffJSON(ctx context.Context, request *coppicev1.DiffRequest) error {
	out := result.NewDiffWriter(os.Stdout)
	var writeErr error
	err := a.streamDiff(ctx, request, func(part *coppicev1.DiffResponse) bool {
		writeErr = out.Add(part)
		return writeErr == nil
	})
	if err != nil || writeErr != nil {
		return cmp.Or(writeErr, err)
	}
	return out.Finish()
}

// diffPrinter prints a diff as its parts arrive.
type diffPrinter struct {
	*bufio.Writer
	*coppicev1.DiffRequest
	terminal, blocks bool

	tally              result.Tally
	added, removed     int64
	ranges, rangeBytes int64
	summary            result.DiffSummary
}

func (a *app) printDiff(ctx context.Context, request *coppicev1.DiffRequest) error {
	p := &diffPrinter{
		Writer: bufio.NewWriter(os.Stdout), DiffRequest: request, terminal: term.IsTerminal(int(os.Stdout.Fd())),
	}
	err := a.streamDiff(ctx, request, p.part)
	if err == nil {
		p.finish()
	}
	flushErr := p.Flush()
	if cursor := p.summary.NextCursor; cursor != "" {
		fmt.Fprintln(os.Stderr, "coppice: there are more changes; go on with --cursor", cursor)
	}
	return cmp.Or(err, flushErr)
}

func (p *diffPrinter) finish() {
	for _, d := range p.summary.Directories {
		p.printf("%s | %s\n", quotePath(d.Path+"/"), tallyText(d.Tally))
	}
	if !p.GetPatch() {
		for _, c := range p.summary.Packages {
			p.printf("%s\n", oneLine(packageText(c)))
		}
	}
	switch {
	case !p.GetStat() || p.GetByDirectory() > 0:
	case p.blocks:
		p.printf("%s changed, in %s\n", bytesText(p.rangeBytes), count(p.ranges, "range"))
	default:
		p.printf("%s; %s added, %d removed\n", tallyText(p.tally), count(p.added, "line"), p.removed)
	}
}

func packageText(c result.PackageChange) string {
	versions := c.OldVersion + c.Version
	if c.OldVersion != "" && c.Version != "" {
		versions = c.OldVersion + " -> " + c.Version
	}
	return fmt.Sprintf("%-9s %s %s %s (%s)", "package", c.Change, c.Name, versions, c.Manager)
}

// printf ignores errors, since Flush reports them.
func (p *diffPrinter) printf(format string, args ...any) { _, _ = fmt.Fprintf(p, format, args...) }

func (p *diffPrinter) part(part *coppicev1.DiffResponse) bool {
	p.blocks = p.blocks || part.GetKind() == string(engine.KindBlock)
	if part.GetOldSize() != part.GetSize() {
		p.printf("resized from %d to %d bytes\n", part.GetOldSize(), part.GetSize())
	}
	for _, r := range part.GetRanges() {
		p.ranges, p.rangeBytes = p.ranges+1, p.rangeBytes+r.GetLength()
		if !p.GetStat() {
			p.printf("offset %d, length %d\n", r.GetOffset(), r.GetLength())
		}
	}
	for _, c := range part.GetChanges() {
		countChange(&p.tally, c.GetChange())
		p.added, p.removed = p.added+int64(c.GetLinesAdded()), p.removed+int64(c.GetLinesRemoved())
		if p.GetPatch() {
			p.patch(c)
		} else if p.GetStat() {
			p.printf("%s%s\n", changeText(c), amountText(c))
		} else {
			p.printf("%s\n", changeText(c))
		}
	}
	p.printf("%s", part.GetBinaryPatch())
	p.summary = result.DiffSummaryOf(part)
	return p.Flush() == nil
}

func countChange(t *result.Tally, change string) {
	switch engine.ChangeKind(change) {
	case engine.Added:
		t.Added++
	case engine.Removed:
		t.Removed++
	case engine.Modified:
		t.Modified++
	case engine.Renamed:
		t.Renamed++
	}
}

func tallyText(t result.Tally) string {
	var parts []string
	kinds := []engine.ChangeKind{engine.Added, engine.Removed, engine.Modified, engine.Renamed}
	for i, n := range []int64{t.Added, t.Removed, t.Modified, t.Renamed} {
		if n > 0 {
			parts = append(parts, fmt.Sprint(n, " ", kinds[i]))
		}
	}
	return cmp.Or(strings.Join(parts, ", "), "no changes")
}

func changeText(c *coppicev1.Change) string {
	slash := either(c.GetType() == "directory", "/", "")
	text := quotePath(string(c.GetPath()) + slash)
	if c.GetChange() == string(engine.Renamed) {
		text = quotePath(string(c.GetFrom())+slash) + " -> " + text
	}
	// A change of content always changes the mtime too, so that is not shown.
	differs := strings.Replace(strings.Join(c.GetDiffers(), ", "), "content, mtime", "content", 1)
	if differs != "" && (differs != "content" || c.GetChange() != string(engine.Modified)) {
		text += " (" + differs + ")"
	}
	return fmt.Sprintf("%-9s %s", c.GetChange(), text)
}

func amountText(c *coppicev1.Change) string {
	if c.GetBinary() {
		return " | " + bytesText(c.GetOldSize()) + " -> " + bytesText(c.GetSize())
	}
	if c.GetLinesAdded()+c.GetLinesRemoved() > 0 {
		return fmt.Sprintf(" | +%d -%d", c.GetLinesAdded(), c.GetLinesRemoved())
	}
	return ""
}
