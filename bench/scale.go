package main

import "github.com/dustin/go-humanize"

const million = 1_000_000

// scaled multiplies a size, or a target that depends on one, by -scale.
func scaled[N int | int64 | float64](n N) N { return n * N(*scale) }

// scaledText returns a scaled size as text, for a figure's name.
func scaledText(n int) string { return humanize.Comma(int64(scaled(n))) }

func scaledDisk() int64 { return scaled[int64](diskSize) / *shrink }
