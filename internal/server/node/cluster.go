package node

import (
	"context"
	"errors"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/control"
	"github.com/coppicefs/coppice/internal/server/peer"
	"github.com/coppicefs/coppice/internal/server/proxy"
	"github.com/coppicefs/coppice/internal/server/routing"
	"github.com/coppicefs/coppice/internal/socket"
)

// Cluster makes a node one replica of a cluster.
type Cluster struct {
	Node, Zone string
	Peers      []engine.Peer
	Key        []byte
}

// The services that nodes offer each other.
const (
	raftService      = "raft"
	operatorService  = "operator"
	controlService   = "control"
	s3Service        = "s3"
	localNBDService  = "operator-nbd"
	nbdService       = "nbd"
	directoryService = "directory"
	errandService    = "errands"
)

// leaderTimeout is how long a request waits for there to be a leader.
const leaderTimeout = 10 * time.Second

// member is a node of a cluster. It serves requests while it leads, and otherwise forwards them to the leader.
type member struct {
	*node
	replica  *engine.Replica
	dialer   peer.Dialer
	life     context.Context // ends when the listeners stop
	restored chan struct{}   // closed once the mounts are up
	requests inFlight
	remote   *forwarder // forwards the control API's requests that arrive over TCP

	mu       sync.Mutex
	engine   *engine.Engine // the engine of the last term in which this node led
	surfaces *surfaces      // the surfaces of that engine
}

// runMember is like Run, for a node of a cluster. The listeners start first and stop last, since the other nodes, and
// this node's own mounts, connect through them.
func runMember(ctx context.Context, n *node, opts engine.Options) (err error) {
	c, network := n.config.Cluster, n.config.Network
	m := &member{
		node:     n,
		restored: make(chan struct{}),
		dialer:   peer.Dialer{Key: c.Key, TLS: network.TLS != nil, Insecure: network.Insecure},
	}
	for _, p := range c.Peers {
		if err := m.dialer.Check(p.Address); err != nil {
			return err
		}
	}
	raftDialer := m.dialer
	raftDialer.Stall = 1500 * time.Millisecond
	m.replica, err = engine.OpenReplica(n.config.DataDir, opts, engine.ClusterOptions{
		Node: c.Node, Zone: c.Zone, Peers: c.Peers, Drain: m.requests.drain,
		Dial: func(ctx context.Context, address string) (net.Conn, error) {
			return raftDialer.Dial(ctx, address, raftService)
		},
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.replica.Close()) }()
	n.mountTable = newMountTable(clusterDisks{n.config}, n.config)

	life, stopListening := context.WithCancel(context.WithoutCancel(ctx))
	defer stopListening()
	listeners, life := errgroup.WithContext(life)
	m.life, n.openControlPort = life, n.serveControlPort(life, listeners)
	if err := n.serve(life, listeners, m.startForwarders(listeners), m); err != nil {
		return err
	}
	if n.router != nil {
		go m.leadWhenElected()
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		select {
		case <-m.replica.Done():
		case <-life.Done():
		}
		stop()
	}()

	err = m.restoreMounts(ctx)
	if err == nil {
		n.serveUntil(ctx)
	} else if ctx.Err() != nil {
		err = nil
	}
	n.pauseSandboxes()
	n.close()
	m.replica.Retire()
	stopListening()
	return errors.Join(err, awaitListeners(listeners, m.replica))
}

func (m *member) restoreMounts(ctx context.Context) error {
	defer close(m.restored)
	m.log.Info("looking for the cluster", "node", m.config.Cluster.Node, "zone", m.config.Cluster.Zone)
	for ctx.Err() == nil {
		if _, err := m.awaitLeader(ctx, time.Now().Add(leaderTimeout), nil); err == nil {
			return m.restore(ctx, m.config.Mounts)
		}
	}
	return ctx.Err()
}

var errNoLeader = errors.New(
	"the cluster has no leader that this node can reach; most of its nodes must be up and connected, " +
		"and a node leads only once it has reached the bucket")

// awaitLeader returns once this node has an engine, or knows of another node that leads. If a leader has just failed a
// request, failed is its Current context, and awaitLeader pauses briefly before it returns that leader again.
func (m *member) awaitLeader(ctx context.Context, deadline time.Time, failed context.Context) (engine.Leader, error) {
	for {
		l := m.replica.Leader()
		usable := l.Engine != nil || l.Name != "" && l.Name != m.config.Cluster.Node
		wait := time.Until(deadline)
		if usable && l.Current != failed {
			return l, nil
		}
		if wait <= 0 {
			return l, errNoLeader
		}
		if usable {
			wait = retryPause
		}
		select {
		case <-l.Current.Done():
		case <-time.After(wait):
		case <-ctx.Done():
			return l, context.Cause(ctx)
		case <-m.life.Done():
			return l, errors.New("this node is stopping")
		}
		failed = nil
	}
}

// awaitOwnSurfaces returns the surfaces with which to serve a request that another node has forwarded. It returns nil
// unless this node leads, or is about to.
func (m *member) awaitOwnSurfaces(ctx context.Context) *surfaces {
	l, _ := m.awaitLeader(ctx, time.Now().Add(leaderTimeout), nil)
	return m.surfacesOf(l.Engine)
}

func (m *member) surfacesOf(e *engine.Engine) *surfaces {
	if e == nil {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.engine != e {
		if e.Err() != nil && m.surfaces != nil { // A caller is late, and must not displace the next term's surfaces.
			return m.surfaces
		}
		m.engine, m.surfaces = e, m.newSurfaces(e)
	}
	return m.surfaces
}

// startForwarders returns the surfaces behind the node's listeners, which forward to the leader when this node does not
// lead. It also starts the services to which the other nodes forward.
func (m *member) startForwarders(listeners *errgroup.Group) *surfaces {
	errands := func(s *surfaces) connService { return s.errands }
	peers := map[string]func(net.Conn){
		errandService:   m.acceptRelayed(errands),
		raftService:     m.replica.Accept,
		localNBDService: m.acceptRelayed(func(s *surfaces) connService { return s.localNBD }),
		nbdService:      m.acceptRelayed(func(s *surfaces) connService { return s.relayedNBD }),
	}
	addForwarder := func(service string, pick func(*surfaces) http.Handler) *forwarder {
		queue := socket.NewQueue()
		// The wrapper hides a tls.Conn, on which http.Server would not look for unencrypted HTTP/2.
		peers[service] = func(conn net.Conn) { queue.Put(struct{ net.Conn }{conn}) }
		f := newForwarder(m, service, queue, pick)
		m.serveNodes(m.life, listeners, queue, http.HandlerFunc(f.serveForwarded))
		return f
	}
	operator := addForwarder(operatorService, func(s *surfaces) http.Handler { return s.operator })
	m.remote = addForwarder(controlService, func(s *surfaces) http.Handler { return s.control })
	s3 := addForwarder(s3Service, func(s *surfaces) http.Handler { return s.s3 })
	directory := addForwarder(directoryService, func(s *surfaces) http.Handler {
		return routing.ServeDirectory(s.directory)
	})
	m.startRouter(m.life, func() routing.Directory {
		if s := m.surfacesOf(m.replica.Leader().Engine); s != nil {
			return s.directory
		}
		return routing.AskLeader{Transport: directory.transport}
	}, m.forwardConn(errandService, nil, errands))

	warnings := rate.Sometimes{Interval: 10 * time.Second}
	fromPeers := peer.Handler(m.dialer.Key, peers, func(address string) {
		warnings.Do(func() { m.log.Warn("refused a node that has a different cluster key", "from", address) })
	})
	ownControl := m.withOwnProcedures(m.remote)
	return &surfaces{
		operator: m.withOwnProcedures(operator), s3: s3,
		control: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.HasPrefix(r.URL.Path, peer.Path) {
				fromPeers.ServeHTTP(w, r)
			} else {
				ownControl.ServeHTTP(w, r)
			}
		}),
		localNBD: m.forwardConn(localNBDService, nil, func(s *surfaces) connService { return s.localNBD }),
		remoteNBD: m.forwardConn(nbdService, m.config.Network.TLS,
			func(s *surfaces) connService { return s.remoteNBD }),
	}
}

// withOwnProcedures serves the requests that are about this node itself, and forwards the rest.
func (m *member) withOwnProcedures(f *forwarder) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", f)
	own := control.OwnHandler(m.node, f.clientFor, f.fromOperator)
	for _, procedure := range control.OwnProcedures {
		mux.HandleFunc(procedure, func(w http.ResponseWriter, r *http.Request) {
			// The sender is not authenticated yet.
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(proxy.BodyTimeout))
			select {
			case <-m.restored:
				own.ServeHTTP(w, r)
			case <-time.After(leaderTimeout):
				f.refuse(w, r, errNoLeader)
			}
		})
	}
	return mux
}

// inFlight counts the short requests that this node's engine is serving.
type inFlight struct{ count atomic.Int64 }

// drainTimeout limits how long a hand-over waits for those requests, since writers are held up meanwhile.
const drainTimeout = 50 * time.Millisecond

func (f *inFlight) drain() {
	for began := time.Now(); f.count.Load() > 0 && time.Since(began) < drainTimeout; {
		time.Sleep(time.Millisecond)
	}
}
