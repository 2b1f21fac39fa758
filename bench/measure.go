package main

import (
	"slices"
	"syscall"
	"time"
)

// samples are one contestant's measurements of one job.
type samples []float64

func (s samples) quantile(q float64) float64 {
	return slices.Sorted(slices.Values(s))[min(len(s)-1, int(q*float64(len(s))))]
}

func (s samples) median() float64 { return s.quantile(0.5) }

func (s samples) mapped(convert func(float64) float64) (converted samples) {
	for _, value := range s {
		converted = append(converted, convert(value))
	}
	return converted
}

// per turns times into speeds.
func (s samples) per(amount float64) samples {
	return s.mapped(func(value float64) float64 { return amount / value })
}

// once is for what is measured a single time.
func once[N int | int64 | uint64 | float64](value N) samples { return samples{float64(value)} }

func seconds(work func()) float64 {
	began := time.Now()
	work()
	return time.Since(began).Seconds()
}

// inTurn runs each contestant once a round.
func inTurn(rounds int, contestants ...func(round int) float64) []samples {
	all := make([]samples, len(contestants))
	for round := range rounds {
		for i := range contestants {
			next := (i + round) % len(contestants) // nobody always goes first
			all[next] = append(all[next], contestants[next](round))
		}
	}
	return all
}

// A contestant does several jobs in a round, and records each under its name.
type contestant struct {
	name string
	// needs is a program, without which it is left out.
	needs string
	round func(round int, record func(job string, value float64))
}

// scores are by contestant, and then by job.
type scores map[string]map[string]samples

// contest is inTurn for such contestants. The first is Coppice.
func contest(rounds int, contestants ...contestant) scores {
	all := scores{}
	var turns []func(int) float64
	for _, c := range contestants {
		if c.needs != "" && !installed(c.needs) {
			continue
		}
		own := map[string]samples{}
		all[c.name] = own
		turns = append(turns, func(round int) float64 {
			c.round(round, func(job string, value float64) { own[job] = append(own[job], value) })
			return 0
		})
	}
	inTurn(rounds, turns...)
	return all
}

const us = "Coppice"

func (s scores) figure(job string, u unit, peer string) figure {
	return figure{job, u, s[us][job], peer, s[peer][job]}
}

// settle has the host write back what the last contestant left.
func settle() { syscall.Sync() }
