package monitor

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/coppicefs/coppice/engine"
)

// stateCollector collects the metrics that are read from a node at each scrape. In a cluster, only the leader reports
// those of the store and the replicas.
type stateCollector struct{ node Node }

// Describe describes no metrics, since the set depends on which node leads.
func (stateCollector) Describe(chan<- *prometheus.Desc) {}

func (s stateCollector) Collect(out chan<- prometheus.Metric) {
	sink(out).gauge("mounts_down", "Mounts that could not be made again after a restart.", float64(s.node.MountsDown()))
	e := s.node.Engine()
	if c := s.node.Cluster(); c != nil {
		sink(out).cluster(*c, e != nil)
	}
	if e == nil {
		return
	}
	if status, err := e.Status(context.Background()); err == nil { // It fails if the node has just lost the lead.
		sink(out).store(status)
		sink(out).standingCopies(status.StandingCopies)
	}
}

type sink chan<- prometheus.Metric

func (out sink) put(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels) {
	out <- prometheus.MustNewConstMetric(prometheus.NewDesc("coppice_"+name, help, nil, labels), kind, value)
}

func (out sink) gauge(name, help string, value float64) {
	out.put(prometheus.GaugeValue, name, help, value, nil)
}

func (out sink) store(s engine.Status) {
	out.gauge("fault", "1 while status reports a fault.", oneIf(s.Fault != nil))
	out.gauge("host_only", "1 if the server has no bucket off its host.", oneIf(s.HostOnly))
	out.gauge("disks", "Disks of all tenants.", float64(s.Disks))
	out.gauge("checkpoints", "Checkpoints of all tenants.", float64(s.Checkpoints))
	out.gauge("unflushed_bytes", "The part of the journal that the bucket lacks.", float64(s.LocalBytes))
	out.gauge("fullest_share_ratio", "The largest backlog, as a fraction of its tenant's share.", s.FullestShare)
	out.gauge("unflushed_limit_bytes", "The size of the unflushed journal at which writes are refused.",
		float64(s.JournalLimit))
	out.gauge("flushed_timestamp_seconds", "A time before which the bucket has every write, or 0.",
		float64(max(0, s.Flushed.Unix())))
	out.gauge("write_back_pending", "Changed files and directories that linked disks have yet to write back.",
		float64(s.PendingWriteBack))
	out.gauge("write_back_delay_seconds", "How long the oldest of those has waited.", s.WriteBackDelay.Seconds())
	out.gauge("logical_bytes", "What disks hold, with shared data counted for each.", float64(s.LogicalBytes))
	out.gauge("live_bytes", "What disks and checkpoints need, with shared data counted once.", float64(s.LiveBytes))
	out.gauge("stored_bytes", "What the bucket holds.", float64(s.StoredBytes))
	out.gauge("dead_bytes", "What the bucket's packs hold that is no longer needed, before compression.",
		float64(s.DeadBytes))
	out.gauge("cache_bytes", "Host space for data that the bucket holds too.", float64(s.CacheBytes))
	out.gauge("cache_limit_bytes", "The limit of the cache's host space.", float64(s.CacheLimit))
	out.put(prometheus.CounterValue, "cache_hits_total", "Reads that the cache answered.", float64(s.CacheHits), nil)
	out.put(prometheus.CounterValue, "cache_misses_total", "Reads that waited for a bucket.",
		float64(s.CacheMisses), nil)
}

func (out sink) standingCopies(t engine.StandingCopyTotals) {
	out.gauge("standing_copies", "Pushes that the server repeats.", float64(t.Count))
	out.gauge("standing_copies_failing", "Standing copies whose last push failed.", float64(t.Failing))
	out.gauge("standing_copy_lag_seconds", "The greatest age of the newest state that a receiver is known to have.",
		t.LongestLag.Seconds())
	out.gauge("standing_copy_overdue_seconds", "The most by which a standing copy's lag exceeds its interval.",
		t.MostOverdue.Seconds())
	out.put(prometheus.CounterValue, "standing_copy_failures_total", "Pushes of standing copies that failed.",
		float64(t.Failures), nil)
}

func (out sink) cluster(c engine.Cluster, leads bool) {
	out.gauge("cluster_has_leader", "1 while this node knows of a leader.", oneIf(c.Leader != ""))
	out.gauge("cluster_is_leader", "1 while this node leads.", oneIf(leads))
	out.gauge("cluster_term", "Rises with each election.", float64(c.Term))
	if !leads {
		return
	}
	for _, n := range c.Nodes {
		if n.Leaving && !n.Up { // Its replacement may have the same name.
			continue
		}
		labels := prometheus.Labels{"node": n.Name}
		out.put(prometheus.GaugeValue, "replica_up", "1 while the leader hears from a node.", oneIf(n.Up), labels)
		out.put(prometheus.GaugeValue, "replica_lag_bytes", "The part of the journal that a node lacks.",
			float64(n.Behind), labels)
	}
}
