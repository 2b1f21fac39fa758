package main

import (
	"encoding/xml"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAReportHasSpreadsVerdictsAndAbsentPeers(t *testing.T) {
	next := 0.0
	counting := func(_ int, record func(string, float64)) { next++; record("a <job>", next) }
	all := compareAll(3, candidate{coppiceName, "", counting}, candidate{"here", "", counting},
		candidate{"away", "no-such-program", counting})
	require.Equal(t, samplesByName{coppiceName: {"a <job>": {1, 4, 5}}, "here": {"a <job>": {2, 3, 6}}}, all)

	all.figure("a <job>", secs, "here").ratioAtMost(1.25)
	all.figure("a <job>", perSec, "here").withoutTarget()
	all.figure("a <job>", secs, "away").fasterBy(4)
	require.Equal(t, []string{"no-such-program"}, report.Absent)
	require.Equal(t, "| a <job> | 4.00 s ±50% | here: 3.00 s ±67% | 1.33x | ≤ 1.25x | no |\n",
		report.Figures[0].String())
	require.Equal(t, "| a <job> | 4.00 s ±50% | away: absent |  | ≥ 4.00x |  |\n", report.Figures[2].String())

	var drawn struct {
		Bars []struct {
			X int `xml:"x,attr"`
		} `xml:"g>rect"`
	}
	require.NoError(t, xml.Unmarshal(must(chart(report.Figures)), &drawn))
	require.Len(t, drawn.Bars, 2)
	require.Equal(t, []int{position(0.75), chartMiddle}, []int{drawn.Bars[0].X, drawn.Bars[1].X})
}
