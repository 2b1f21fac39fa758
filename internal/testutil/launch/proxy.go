package launch

import (
	"context"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/coppicefs/coppice/internal/bufpool"
)

// Proxy is a proxy for an object store on loopback. It counts requests, and can delay, slow or refuse them.
type Proxy struct {
	*httptest.Server
	Requests atomic.Int64
	Sent     atomic.Int64  // the bytes of all responses
	Delay    atomic.Int64  // a time.Duration, added to each request
	Refuse   atomic.Int64  // if set, the status that each request gets
	Rate     *rate.Limiter // bytes a second, over all responses
}

// NewProxy starts a proxy to the store at an address.
func NewProxy(address string) *Proxy {
	p := &Proxy{Rate: rate.NewLimiter(rate.Inf, 4<<20)}
	next := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address})
	next.Transport = &http.Transport{MaxIdleConnsPerHost: 128, DisableCompression: true}
	next.BufferPool = bufpool.OfSize(256 << 10) // Large buffers take little of the CPU that is being measured.
	next.ErrorLog = log.New(io.Discard, "", 0)
	p.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		p.Requests.Add(1)
		time.Sleep(time.Duration(p.Delay.Load()))
		if status := p.Refuse.Load(); status != 0 {
			w.WriteHeader(int(status))
		} else {
			next.ServeHTTP(paced{w, r.Context(), p}, r)
		}
	}))
	return p
}

type paced struct {
	http.ResponseWriter
	ctx   context.Context
	proxy *Proxy
}

func (p paced) Write(b []byte) (int, error) {
	if err := p.proxy.Rate.WaitN(p.ctx, len(b)); err != nil {
		return 0, err
	}
	p.proxy.Sent.Add(int64(len(b)))
	return p.ResponseWriter.Write(b)
}
