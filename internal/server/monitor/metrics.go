package monitor

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/backends"
)

// Metrics holds the metrics that last as long as the process, even as engines come and go. No label holds a user's
// text.
type Metrics struct {
	registry                         *prometheus.Registry
	syncs                            prometheus.Histogram
	requests, errors, bytes, seconds *prometheus.CounterVec
}

// NewMetrics returns the metrics for the server of a data directory.
func NewMetrics(version, dataDir string) *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	add := promauto.With(registry)
	add.NewGauge(prometheus.GaugeOpts{
		Name: "coppice_build_info", Help: "Always 1.", ConstLabels: prometheus.Labels{"version": version},
	}).Set(1)
	add.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "coppice_host_free_bytes", Help: "Free space on the data directory's file system.",
	}, func() float64 {
		var space unix.Statfs_t
		_ = unix.Statfs(dataDir, &space) // A failure reports no free space.
		return float64(space.Bavail) * float64(space.Bsize)
	})
	perBucket := func(name, help string) *prometheus.CounterVec {
		return add.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{"bucket", "verb"})
	}
	return &Metrics{
		registry: registry,
		syncs: add.NewHistogram(prometheus.HistogramOpts{
			Name: "coppice_sync_duration_seconds", Help: "How long callers waited for their writes to be durable.",
			Buckets: []float64{.0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 10},
		}),
		requests: perBucket("coppice_bucket_requests_total", "Requests to object stores, with each try counted."),
		errors:   perBucket("coppice_bucket_errors_total", "Requests to object stores that failed or timed out."),
		bytes:    perBucket("coppice_bucket_bytes_total", "Bytes that requests to object stores moved."),
		seconds:  perBucket("coppice_bucket_seconds_total", "Time that requests to object stores took."),
	}
}

// ObserveSync records the duration of a sync. It is meant for engine.Options.OnSync.
func (m *Metrics) ObserveSync(took time.Duration) { m.syncs.Observe(took.Seconds()) }

// Observing returns a copy of a policy that counts its requests, labelled with a kind of bucket.
func (m *Metrics) Observing(kind string, p backends.Policy) backends.Policy {
	p.Observe = func(try backends.Try) {
		m.requests.WithLabelValues(kind, try.Verb).Inc()
		m.bytes.WithLabelValues(kind, try.Verb).Add(float64(try.Bytes))
		m.seconds.WithLabelValues(kind, try.Verb).Add(try.Time.Seconds())
		m.errors.WithLabelValues(kind, try.Verb).Add(oneIf(try.Failed))
	}
	return p
}

func (m *Metrics) handler(node Node) http.Handler {
	present := prometheus.NewRegistry()
	present.MustRegister(stateCollector{node})
	return promhttp.HandlerFor(prometheus.Gatherers{m.registry, present},
		promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
