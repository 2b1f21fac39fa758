package main

import "github.com/dustin/go-humanize"

const million = 1_000_000

// scaled is a suite's size, or a target that follows one, after -scale.
func scaled[N int | int64 | float64](n N) N { return n * N(*scale) }

// many is such a size, for a figure's name.
func many(n int) string { return humanize.Comma(int64(scaled(n))) }

func scaledDisk() int64 { return scaled[int64](diskSize) }
