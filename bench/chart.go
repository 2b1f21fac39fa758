package main

import (
	"bytes"
	"html/template"
	"math"
)

// Each bar is how many times better or worse Coppice is than a reference, on a scale of doublings.
const (
	chartMiddle, perDoubling, mostDoublings = 820, 44, 5
	chartTop, lineHeight                    = 52, 20
)

var chartSVG = template.Must(template.New("").Parse(`<svg xmlns="http://www.w3.org/2000/svg"
 width="1110" height="{{.Height}}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="{{.Middle}}" y="16" text-anchor="middle" font-weight="bold">← Coppice is worse · Coppice is better →</text>
{{range .Ticks}}<line x1="{{.X}}" x2="{{.X}}" y1="40" y2="100%" stroke="#ddd"/>
<text x="{{.X}}" y="35" text-anchor="middle" fill="#666">{{.Times}}x</text>
{{end}}{{range .Bars}}<g transform="translate(0 {{.Y}})">
<text x="585" y="4" text-anchor="end">{{.Name}} <tspan fill="#666">· {{.Against}}</tspan></text>
<rect x="{{.X}}" y="-7" width="{{.Width}}" height="14" fill="{{if .Better}}#4a9d6e{{else}}#d9822b{{end}}"/>
<line x1="{{.Low}}" x2="{{.High}}" stroke="black"/>
<text x="1100" y="4" text-anchor="end">{{.Ratio}}</text></g>
{{end}}</svg>
`))

type bar struct {
	Name, Against, Ratio   string
	X, Y, Width, Low, High int
	Better                 bool
}

func position(advantage float64) int {
	return chartMiddle + int(perDoubling*min(max(math.Log2(advantage), -mostDoublings), mostDoublings))
}

// chart draws the figures that have a reference. A bar's line spans what the two sides' quartiles allow.
func chart(rows []row) ([]byte, error) {
	type tick struct{ X, Times int }
	var page struct {
		Middle, Height int
		Ticks          []tick
		Bars           []bar
	}
	for _, r := range rows {
		over, under := r.Reference, r.Ours
		if r.Reference.median() == 0 || r.Ours.Median == 0 {
			continue
		}
		if r.unit.moreIsBetter {
			over, under = under, over
		}
		advantage := over.Median / under.Median
		end := position(advantage)
		page.Bars = append(page.Bars, bar{
			Name:    r.Name,
			Against: r.Reference.Name,
			Ratio:   times(max(advantage, 1/advantage)),
			Better:  advantage >= 1,
			X:       min(end, chartMiddle),
			Y:       chartTop + len(page.Bars)*lineHeight,
			Width:   max(end-chartMiddle, chartMiddle-end, 1),
			Low:     position(over.Low / under.High),
			High:    position(over.High / under.Low),
		})
	}
	for doublings := -mostDoublings; doublings <= mostDoublings; doublings++ {
		page.Ticks = append(page.Ticks, tick{chartMiddle + doublings*perDoubling, 1 << max(doublings, -doublings)})
	}
	page.Middle, page.Height = chartMiddle, chartTop+len(page.Bars)*lineHeight
	var svg bytes.Buffer
	err := chartSVG.Execute(&svg, page)
	return svg.Bytes(), err
}
