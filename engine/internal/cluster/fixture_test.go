package cluster

import (
	"context"
	"errors"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/store/storetest"
)

// service is what a test's leader serves.
type service struct {
	*storetest.Table
	leadership *Leadership
}

// testCluster is the nodes a, b and c, joined by pipes. A node's name is also its zone and its address.
type testCluster struct {
	t      *testing.T
	bucket string
	hosts  map[string]*storetest.Host

	mu      sync.Mutex
	running map[string]*Replica[*service]
	cutOff  string                // a node that no connection reaches
	conns   map[string][]net.Conn // by each of their two nodes
	drained []string              // the nodes whose Drain has been called, in order
}

var nodeNames = []string{"a", "b", "c"}

// withCluster runs a test on a fake clock, once a new cluster has started.
func withCluster(t *testing.T, test func(*testing.T, *testCluster)) {
	synctest.Test(t, func(t *testing.T) {
		c := &testCluster{
			t: t, bucket: t.TempDir(), hosts: map[string]*storetest.Host{},
			running: map[string]*Replica[*service]{}, conns: map[string][]net.Conn{},
		}
		for _, name := range nodeNames {
			c.hosts[name] = storetest.NewHost(t, c.bucket)
			c.start(name)
		}
		t.Cleanup(func() {
			c.stop(nodeNames...)
			time.Sleep(time.Minute) // The last connections time out.
		})
		test(t, c)
	})
}

func (c *testCluster) start(name string) {
	node := replica.Options{Name: name, Zone: name}
	node.Dial = func(_ context.Context, address string) (net.Conn, error) { return c.dial(name, address) }
	for _, peer := range nodeNames {
		node.Peers = append(node.Peers, &replica.Member{Name: peer, Address: peer})
	}
	r, err := Open("data", Options[*service]{
		Node: node, Store: c.hosts[name].Options, Serve: serve, RunAlone: runAlone,
		Drain: func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.drained = append(c.drained, name)
		},
	})
	require.NoError(c.t, err)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.running[name] = r
}

func serve(s *store.Store, leadership *Leadership) (*service, error) {
	table, err := storetest.Start(s)
	if err == nil {
		s.StartBackground()
	}
	return &service{table, leadership}, err
}

func runAlone(ctx context.Context, dir string, opts store.Options) (*store.Store, error) {
	table, err := storetest.Open(dir, opts)
	if err != nil {
		return nil, err
	}
	table.StartBackground()
	return table.Store, errors.Join(table.Flush(ctx), table.Close())
}

func (c *testCluster) dial(from, to string) (net.Conn, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.running[to] == nil || c.cutOff == from || c.cutOff == to {
		return nil, errors.New("connection refused")
	}
	near, far := net.Pipe()
	c.conns[from], c.conns[to] = append(c.conns[from], near), append(c.conns[to], near)
	go c.running[to].Accept(far)
	return near, nil
}

// isolate cuts one node off from the others, or with no name ends that.
func (c *testCluster) isolate(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cutOff = name
	for _, conn := range c.conns[name] {
		_ = conn.Close()
	}
}

func (c *testCluster) node(name string) *Replica[*service] {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.running[name]
}

// close stops a node, if it is running, and returns what Close does.
func (c *testCluster) close(name string) (err error) {
	if r := c.node(name); r != nil {
		err = r.Close()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.running, name)
	return err
}

// stop stops nodes, one after another.
func (c *testCluster) stop(names ...string) {
	for _, name := range names {
		require.NoError(c.t, c.close(name))
	}
}

// leader waits for one that a majority confirms.
func (c *testCluster) leader() (string, *service) {
	c.t.Helper()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		for _, name := range nodeNames {
			r := c.node(name)
			if r == nil {
				continue
			}
			if s := r.Leader().Service; s != nil && s.Confirm() == nil {
				return name, s
			}
		}
	}
	c.t.Fatal("no leader within a minute")
	return "", nil
}

// requireValue checks the value of "key", the one key that the tests write.
func requireValue(t *testing.T, table *storetest.Table, want string) {
	t.Helper()
	got, err := table.Get("key")
	require.NoError(t, err)
	require.Equal(t, want, got)
}

// takeOver starts a single server on the cluster's bucket, and reports whether that had to ask the cluster first.
func (c *testCluster) takeOver() (_ *storetest.Table, asked bool) {
	host := storetest.NewHost(c.t, c.bucket)
	host.TakeOver = true
	table, err := storetest.Open("data", host.Options)
	require.NoError(c.t, err)
	table.StartBackground()
	c.t.Cleanup(func() { require.NoError(c.t, table.Close()) })
	return table, host.Link.Asked.Load()
}
