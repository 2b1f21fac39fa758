package main

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// limitMemory keeps the process within the budget, and sets the pace of its garbage collector.
func limitMemory(budget int64) {
	const outsideTheHeap = 40 << 20 // the program's own pages
	debug.SetMemoryLimit(budget*9/10 - outsideTheHeap)
	paceCollector()
}

// paceCollector sets how far the heap may grow, now and after each collection.
func paceCollector() {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetGCPercent(heapGrowthPercent(live[0].Value.Uint64()))
	runtime.AddCleanup(new(*int), func(struct{}) { paceCollector() }, struct{}{})
}

// heapGrowthPercent lets a small heap triple, and a large one grow by half.
//
// Go never moves an object. So a catalog entry that is allocated among garbage keeps that garbage's pages in use for as
// long as the entry lasts, and an idle server holds about as many such pages as it once let garbage take.
func heapGrowthPercent(live uint64) int {
	const usualGrowth, least, most = 64 << 20, 50, 200
	return int(min(max(100*usualGrowth/max(live, 1), least), most))
}
