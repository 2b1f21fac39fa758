package main

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"regexp"
	"strings"
	"time"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/bucketspec"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func isURL(text string) bool { return strings.Contains(text, "://") }

func refreshFlag(cmd *cobra.Command, with string) *duration {
	refresh := &duration{Duration: engine.DefaultRefresh}
	cmd.Flags().Var(refresh, "refresh", "with "+with+", how long a change in the bucket may take to show")
	return refresh
}

func linkOptions(url string, refresh *duration, readOnly bool) (*coppicev1.LinkOptions, error) {
	if refresh.Duration < engine.MinRefresh {
		return nil, usagef("--refresh must be at least %v", engine.MinRefresh)
	}
	if !isURL(url) {
		return nil, usagef("a link must be a bucket's URL, such as s3://bucket/prefix")
	}
	return &coppicev1.LinkOptions{
		Url: strings.TrimSpace(url), Refresh: durationpb.New(refresh.Duration), ReadOnly: readOnly,
	}, nil
}

var notInName = regexp.MustCompile(`[^a-z0-9]+`)

// useLinkedDisk turns a mount of a bucket's URL into one of a linked disk.
func (a *app) useLinkedDisk(
	ctx context.Context, spec *coppicev1.Mount, refresh *duration, owner *coppicev1.Owner,
) error {
	link, err := linkOptions(spec.GetRef(), refresh, spec.GetReadOnly())
	if err != nil {
		return err
	}
	d, err := a.linkedDisk(ctx, link, owner)
	if a.noServer(err) {
		return fmt.Errorf("a bucket is mounted through a server, and none is running on %s; run 'coppice serve &' in "+
			"this shell, so that it has your credentials, and then mount again", a.target.DataDir)
	}
	if err != nil {
		return err
	}
	const exists = "the bucket's disk %q already exists, with %s %v; remove it first, or leave the flag out"
	if has := d.GetLink().GetRefresh().AsDuration(); refresh.given && has != refresh.Duration {
		return fmt.Errorf(exists, d.GetName(), "--refresh", has)
	}
	if has := ownerText(d.GetLink().GetOwner()); owner != nil && has != ownerText(owner) {
		return fmt.Errorf(exists, d.GetName(), "--owner", has)
	}
	spec.Ref = d.GetName()
	return nil
}

// noteEmptyLink is for a disk that has just been made. A mistyped prefix looks just like a new one.
func noteEmptyLink(d *coppicev1.Disk) {
	if d.GetLink().GetWasEmpty() {
		fmt.Fprintf(os.Stderr, "coppice: %s has no objects, so the disk is empty; if you expected some, check the "+
			"URL, and run 'coppice rm %s'\n", printable(bucketspec.Name(d.GetLink().GetUrl())), d.GetName())
	}
}

// linkedDisk returns a disk that is named after a bucket and linked to it. It creates the disk if need be.
func (a *app) linkedDisk(
	ctx context.Context, link *coppicev1.LinkOptions, owner *coppicev1.Owner,
) (*coppicev1.Disk, error) {
	const longest = 50
	_, path, _ := strings.Cut(bucketspec.Name(link.GetUrl()), "://")
	name := notInName.ReplaceAllString(strings.ToLower(path), "-")
	name = cmp.Or(strings.Trim(name[max(0, len(name)-longest):], "-"), "bucket")
	if link.GetReadOnly() {
		name += "-ro"
	}
	var err error
	for _, name := range []string{name, fmt.Sprintf("%s-%.4x", name, sha256.Sum256([]byte(link.GetUrl())))} {
		// CreateDisk below reports the same errors.
		found, _ := a.client.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: name})
		if has := found.GetDisk().GetLink(); !has.GetPrivate() && bucketspec.Same(has.GetUrl(), link.GetUrl()) {
			return found.GetDisk(), nil
		}
		var made *coppicev1.CreateDiskResponse
		made, err = a.client.CreateDisk(ctx, &coppicev1.CreateDiskRequest{Name: name, Link: link, Owner: owner})
		if connect.CodeOf(err) != connect.CodeAlreadyExists {
			noteEmptyLink(made.GetDisk())
			return made.GetDisk(), err
		}
	}
	return nil, err
}

func (a *app) refresh() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "refresh [DISK]",
		Short: "Update a linked disk with others' changes to its bucket",
		Long: `Returns once DISK shows all that others have changed in its bucket. With no DISK, it refreshes every
linked disk. This also happens automatically, within each disk's --refresh time.`,
		Example: "  coppice refresh data",
		RunE: func(cmd *cobra.Command, args []string) error {
			response, err := a.client.Refresh(cmd.Context(), &coppicev1.RefreshRequest{Disk: optionalArg(args, 0)})
			if err != nil {
				return err
			}
			return a.print(map[string]any{"refreshed": append([]string{}, response.GetDisks()...)}, func(p page) {
				p.linef("Refreshed %s.",
					cmp.Or(strings.Join(response.GetDisks(), ", "), "nothing, since no disk is linked to a bucket"))
			})
		},
	}, diskArg)
}

func linkSummary(l *result.Link) string {
	switch name := bucketspec.Name(l.URL); {
	case l.Private:
		return "private branch of " + name
	case l.ReadOnly:
		return "read-only view of " + name
	default:
		return "view of " + name
	}
}

func printLink(p page, l *result.LinkStatus) {
	if !l.Private {
		p.row("Refresh", time.Duration(l.RefreshSeconds*float64(time.Second)))
		p.row("Write-back", either(l.Pending == 0, "up to date", count(l.Pending, "change")+" pending"))
	}
	for _, c := range l.Conflicts {
		outcome := "their version was kept, since this disk had not written to the file"
		if c.KeptAs != "" {
			outcome = "their version has the name, and this disk's version is " + c.KeptAs
		}
		p.row("CONFLICT", c.Path+" was changed in the bucket too; "+outcome)
	}
	for _, s := range l.Skipped {
		p.row("Skipped", fmt.Sprintf("%.120q: %s", s.Key, s.Why))
	}
}
