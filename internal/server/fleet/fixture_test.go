package fleet

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/control"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// world is some servers, which find each other by the host in a URL.
type world struct {
	t       *testing.T
	servers sync.Map
	dials   atomic.Int64
}

// server is an engine and its Fleet, with an administrator's client of its control API.
type server struct {
	*client.Client
	w            *world
	name, dir    string
	url          string // of its control API
	key          string
	opts         Options
	tamper       atomic.Pointer[func(net.Conn) net.Conn] // wraps the connections that it serves
	running      atomic.Pointer[Fleet]
	adminsSecret string
}

type plainNode struct{ control.Node }

func (plainNode) Removing(_ string, _ engine.Ref, remove func() error) error { return remove() }

// newFleet returns members, each of which is given as NAME or NAME/REGION. The first holds the directory.
func newFleet(t *testing.T, members ...string) (servers []*server) {
	t.Parallel()
	w := &world{t: t}
	for _, member := range members {
		s := w.newServer(member)
		servers = append(servers, s)
		require.NoError(t, servers[0].add(s))
	}
	for _, s := range servers {
		s.status() // This fetches the latest view.
	}
	return servers
}

func (w *world) newServer(member string) *server {
	name, region, _ := strings.Cut(member, "/")
	s := &server{w: w, name: name, dir: w.t.TempDir()}
	s.opts = Options{Dial: s.dial, Region: region, URLs: s.urls}
	w.servers.Store(name, s)
	s.start()
	w.t.Cleanup(s.stop)

	api := httptest.NewUnstartedServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		f := s.running.Load()
		f.Handler(control.RemoteHandler(f.engine, plainNode{})).ServeHTTP(rw, r)
	}))
	api.Config.Protocols = new(http.Protocols)
	api.Config.Protocols.SetUnencryptedHTTP2(true)
	api.Start()
	w.t.Cleanup(api.Close)
	_, secret, err := s.engine().CreateToken(w.t.Context(), engine.TokenOptions{Admin: true})
	s.url, s.adminsSecret = api.URL, must(secret, err)
	s.Client = s.in("")
	return s
}

func (s *server) urls() []string         { return []string{"http://" + s.name} }
func (s *server) fleet() *Fleet          { return s.running.Load() }
func (s *server) engine() *engine.Engine { return s.fleet().engine }
func (s *server) ctx() context.Context   { return s.w.t.Context() }

func (s *server) in(tenant string) *client.Client {
	c := must(client.New(client.Options{Server: s.url, Token: s.adminsSecret, Tenant: tenant}))
	s.w.t.Cleanup(c.Close)
	return c
}

func (s *server) start() {
	s.running.Store(must(Start(must(engine.Open(s.dir, engine.Options{Memory: engine.MinMemory})), s.opts)))
	<-s.fleet().loaded
}

func (s *server) stop() {
	if f := s.running.Swap(nil); f != nil {
		require.NoError(s.w.t, f.engine.Close())
		f.Close()
	}
}

func (s *server) restart() {
	s.stop()
	s.start()
}

func (s *server) dial(_ context.Context, c Cluster) (net.Conn, error) {
	s.w.dials.Add(1)
	found, _ := s.w.servers.Load(strings.TrimPrefix(c.URLs[0], "http://"))
	other, exists := found.(*server)
	if !exists {
		return nil, errors.New("no such host")
	}
	f := other.fleet()
	if f == nil {
		return nil, errors.New("connection refused")
	}
	if other.key != s.key {
		return nil, engine.ErrWrongKey
	}
	near, far := net.Pipe()
	if tamper := other.tamper.Load(); tamper != nil {
		far = (*tamper)(far)
	}
	go f.ServeConn(far)
	return near, nil
}

// stalled is a connection that waits for a gate to open before it takes a second message.
type stalled struct {
	net.Conn
	gate     <-chan struct{}
	closed   chan struct{}
	close    func()
	answered bool
}

func (c *stalled) Write(p []byte) (int, error) {
	if c.answered {
		select {
		case <-c.gate:
		case <-c.closed:
		}
	}
	c.answered = true
	return c.Conn.Write(p)
}

func (c *stalled) Close() error {
	c.close()
	return c.Conn.Close()
}

// stallStreams keeps the server from taking any move or image, while it answers calls.
func (s *server) stallStreams() (resume func()) {
	gate := make(chan struct{})
	s.tamper.Store(new(func(conn net.Conn) net.Conn {
		closed := make(chan struct{})
		return &stalled{Conn: conn, gate: gate, closed: closed, close: sync.OnceFunc(func() { close(closed) })}
	}))
	return func() { close(gate) }
}

func (s *server) add(other *server) error {
	_, err := s.AddCluster(s.ctx(), &coppicev1.AddClusterRequest{Name: other.name, Urls: other.urls()})
	return err
}

func (s *server) remove(name string, force bool) error {
	if _, err := s.RemoveCluster(s.ctx(), &coppicev1.RemoveClusterRequest{Name: name, Force: force}); err != nil {
		return err
	}
	return s.AwaitDrain(s.ctx(), name, nil)
}

func (s *server) status() *coppicev1.GetFleetResponse {
	return must(s.GetFleet(s.ctx(), &coppicev1.GetFleetRequest{}))
}

func (s *server) members() (names []string) {
	for _, c := range s.status().GetClusters() {
		names = append(names, c.GetName())
	}
	return names
}

// create returns the cluster on which the tenant was made.
func (s *server) create(tenant, cluster string, regions ...string) (string, error) {
	response, err := s.CreateTenant(s.ctx(), &coppicev1.CreateTenantRequest{
		Name: tenant, Cluster: cluster,
		Settings: &coppicev1.TenantSettings{Regions: &coppicev1.Regions{Names: regions}},
	})
	return response.GetTenant().GetCluster(), err
}

func (s *server) removeTenant(name string) error {
	_, err := s.RemoveTenant(s.ctx(), &coppicev1.RemoveTenantRequest{Name: name, Force: true})
	return err
}

// tenants lists them as NAME@CLUSTER.
func (s *server) tenants() (list []string) {
	for _, t := range must(s.ListTenants(s.ctx(), &coppicev1.ListTenantsRequest{})).GetTenants() {
		list = append(list, t.GetName()+"@"+t.GetCluster())
	}
	return list
}

func (s *server) beginMove(tenant, cluster string) (*coppicev1.TenantMove, error) {
	response, err := s.MoveTenant(s.ctx(), &coppicev1.MoveTenantRequest{Tenant: tenant, Cluster: cluster})
	return response.GetMove(), err
}

func (s *server) move(tenant, cluster string) {
	move := must(s.AwaitMove(s.ctx(), must(s.beginMove(tenant, cluster)), nil))
	require.Equal(s.w.t, stageDone, move.GetStage(), move.GetFault())
}

func (s *server) routeTo(tenant string) string {
	return must(s.fleet().RouteTenant(s.ctx(), tenant, "")).Cluster.Name
}

func (s *server) token(tenant string) string {
	return must(s.in(tenant).CreateToken(s.ctx(), &coppicev1.CreateTokenRequest{})).GetSecret()
}

// write replaces a file, and makes its disk if need be.
func (s *server) write(tenant, disk, path, content string) error {
	c := s.in(tenant)
	_, _ = c.CreateDisk(s.ctx(), &coppicev1.CreateDiskRequest{Name: disk})
	stream := must(c.WriteFile(s.ctx()))
	_ = stream.Send(&coppicev1.WriteFileRequest{Disk: disk, Path: []byte(path), Data: []byte(content), End: true})
	_, err := stream.CloseAndReceive()
	return err
}

func (s *server) read(tenant, disk, path string) (content string, err error) {
	stream := must(s.in(tenant).ReadFile(s.ctx(), &coppicev1.ReadFileRequest{Ref: disk, Path: []byte(path)}))
	for stream.Receive() {
		content += string(stream.Msg().GetData())
	}
	return content, errors.Join(stream.Err(), stream.Close())
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, 2*time.Minute, 5*time.Millisecond)
}
