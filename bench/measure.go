package main

import (
	"slices"
	"syscall"
	"time"
)

// samples are one candidate's measurements of one job.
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

// once returns the samples of something that is measured a single time.
func once[N int | int64 | uint64 | float64](value N) samples { return samples{float64(value)} }

func seconds(work func()) float64 {
	began := time.Now()
	work()
	return time.Since(began).Seconds()
}

// interleave runs each candidate once in each round, and returns each one's samples.
func interleave(rounds int, candidates ...func(round int) float64) []samples {
	all := make([]samples, len(candidates))
	for round := range rounds {
		for i := range candidates {
			next := (i + round) % len(candidates) // No candidate always goes first.
			all[next] = append(all[next], candidates[next](round))
		}
	}
	return all
}

// A candidate is a system under test. It does several jobs in a round, and records each under the job's name.
type candidate struct {
	name string
	// needs names a program. The candidate is left out if that is not installed.
	needs string
	round func(round int, record func(job string, value float64))
}

// samplesByName holds samples by candidate, and then by job.
type samplesByName map[string]map[string]samples

// compareAll interleaves candidates that each do several jobs. The first is Coppice.
func compareAll(rounds int, candidates ...candidate) samplesByName {
	all := samplesByName{}
	var turns []func(int) float64
	for _, c := range candidates {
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
	interleave(rounds, turns...)
	return all
}

const coppiceName = "Coppice"

func (s samplesByName) figure(job string, u unit, peer string) figure {
	return figure{job, u, s[coppiceName][job], peer, s[peer][job]}
}

// syncHost makes the host write back what the last candidate left in its page cache.
func syncHost() { syscall.Sync() }
