package main

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

// labelFlag collects KEY=VALUE labels. A key alone has an empty value.
type labelFlag map[string]string

func (l labelFlag) Set(text string) error {
	key, value, _ := strings.Cut(text, "=")
	l[strings.TrimSpace(key)] = value
	return engine.Labels(l).Check()
}

func (l labelFlag) String() string { return labelsText(l) }
func (labelFlag) Type() string     { return "KEY=VALUE" }

func labelsText(labels map[string]string) string {
	return strings.Join(result.List(slices.Sorted(maps.Keys(labels)), func(key string) string {
		return "[" + strings.TrimSuffix(key+"="+labels[key], "=") + "]"
	}), " ")
}

func expiryText(at *time.Time) string {
	switch {
	case at == nil:
		return "-"
	case at.Before(time.Now()):
		return "once unneeded"
	}
	// Add 1%, so that 7d does not read as 6 days.
	return "in " + strings.TrimSpace(humanize.RelTime(time.Now(), at.Add(time.Until(*at)/100), "", ""))
}

// expiryNote returns a sentence to append to another, or "" for something that never expires.
func expiryNote(at *time.Time) string {
	if at == nil {
		return ""
	}
	return " It expires " + expiryInFull(*at) + "."
}

func expiryInFull(at time.Time) string {
	return fmt.Sprintf("at %s (%s)", at.Local().Format("2006-01-02 15:04:05 MST"), expiryText(&at))
}

// printExpiry prints an expiry to stderr, for a command whose stdout holds only names for scripts to read.
func (a *app) printExpiry(subject string, at *time.Time) {
	if at != nil && !a.json {
		fmt.Fprintf(os.Stderr, "coppice: %s expires %s\n", subject, expiryInFull(*at))
	}
}

// marks holds the --label and --ttl flags.
type marks struct {
	labels labelFlag
	ttl    duration
}

func addLabelFlags(cmd *cobra.Command, what string) *marks {
	m := &marks{labels: labelFlag{}}
	cmd.Flags().VarP(m.labels, "label", "l", "give "+what+" a label; repeat it for several")
	cmd.Flags().Var(&m.ttl, "ttl", "remove "+what+" after this long, once nothing is using it; 0 is never")
	return m
}

func (m *marks) encode() (map[string]string, *durationpb.Duration) {
	if !m.ttl.given {
		return m.labels, nil
	}
	return m.labels, durationpb.New(m.ttl.Duration)
}

func (a *app) set() *cobra.Command {
	request := &coppicev1.UpdateRequest{}
	var m *marks
	var schedule scheduleFlags
	var good bool
	var message string
	cmd := &cobra.Command{
		Use:   "set REF",
		Short: "Change labels, times to live and periodic checkpoints",
		Long: `Changes the settings of a disk or a checkpoint. Only the settings that you pass are changed.

--checkpoint-every has the server checkpoint a disk at that interval, whenever it has changed. --keep and
--keep-for say how many of those stay, and for how long. With neither, they expire as other automatic
checkpoints do. A disk's last good checkpoint never expires.`,
		Example: `  coppice set attempt-3 --label score=91 --ttl 0
  coppice set work --checkpoint-every 5m --keep 24
  coppice set work@c7 --good -m 'the release'`,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			flags := cmd.Flags()
			request.Ref = args[0]
			request.Labels, request.Ttl = m.encode()
			if flags.Changed("good") {
				request.Good = &good
			}
			if flags.Changed("message") {
				request.Message = new(strings.ToValidUTF8(message, "\uFFFD"))
			}
			schedule.keepGiven = flags.Changed("keep")
			if schedule.every.given || schedule.keepGiven || schedule.keepFor.given {
				if request.Schedule, err = a.amendSchedule(cmd.Context(), args[0], schedule); err != nil {
					return err
				}
			}
			if proto.Equal(request, &coppicev1.UpdateRequest{Ref: args[0]}) {
				return usagef("there is nothing to set; pass a flag such as --label or --ttl")
			}
			response, err := a.client.Update(cmd.Context(), request)
			if err != nil {
				return err
			}
			updated, expires := any(result.DiskOf(response.GetDisk())), response.GetDisk().GetExpires()
			if c := response.GetCheckpoint(); c != nil {
				updated, expires = result.CheckpointOf(c), c.GetExpires()
			}
			note := expiryNote(result.OptionalTime(expires))
			if m.ttl.given && expires == nil {
				note = " It never expires."
			}
			return a.print(updated, func(p page) { p.linef("Updated %s.%s", args[0], note) })
		},
	}
	m = addLabelFlags(cmd, "it")
	cmd.Flags().StringArrayVar(&request.RemoveLabels, "unlabel", nil, "remove the label with this `key`")
	cmd.Flags().BoolVar(&good, "good", false, "mark a checkpoint known good; --good=false removes the mark")
	cmd.Flags().StringVarP(&message, "message", "m", "", "replace a checkpoint's note")
	cmd.Flags().Var(&schedule.every, "checkpoint-every", "checkpoint a disk at this interval; 0 stops that")
	cmd.Flags().Int32Var(&schedule.keep, "keep", 0, "keep the newest `N` periodic checkpoints")
	cmd.Flags().Var(&schedule.keepFor, "keep-for", "keep each periodic checkpoint for this long")
	return a.takes(cmd, refArg)
}

type scheduleFlags struct {
	every, keepFor duration
	keep           int32
	keepGiven      bool
}

// amendSchedule returns a disk's schedule, changed as the given flags say.
func (a *app) amendSchedule(ctx context.Context, ref string, flags scheduleFlags) (*coppicev1.Schedule, error) {
	s := &coppicev1.Schedule{}
	if stops := flags.every.given && flags.every.Duration == 0; !stops && !strings.Contains(ref, "@") {
		response, err := a.client.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: ref})
		if err != nil {
			return nil, err
		}
		proto.Merge(s, response.GetDisk().GetSchedule())
	}
	if flags.every.given {
		s.Every = durationpb.New(flags.every.Duration)
	} else if s.GetEvery().AsDuration() == 0 {
		return nil, usagef("--keep and --keep-for need --checkpoint-every")
	}
	if flags.keepGiven {
		s.Keep = flags.keep
	}
	if flags.keepFor.given {
		s.KeepFor = durationpb.New(flags.keepFor.Duration)
	}
	return s, nil
}

func scheduleText(s *result.Schedule) string {
	text := "every " + secondsText(s.EverySeconds)
	if s.Keep > 0 {
		text += fmt.Sprint(", keeping ", s.Keep)
	}
	if s.KeepForSeconds > 0 {
		text += ", each for " + secondsText(s.KeepForSeconds)
	}
	return text
}
