package replica

import (
	"context"
	"io"
	"net"
	"sync"
	"time"

	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	helloTimeout = 2 * time.Second
	maxHello     = 64 << 10
	maxFetch     = 4 << 20
)

// introduce fills in who this node is.
func (n *Node) introduce(h *Hello) *Hello {
	n.mu.Lock()
	defer n.mu.Unlock()
	h.Name, h.Zone, h.Address, h.Instance = n.opts.Name, n.opts.Zone, n.address, n.instance
	h.Id, h.Cluster = n.stored.GetId(), n.stored.GetCluster()
	h.Version, h.NewestFormat = n.stored.GetVersion(), n.opts.NewestFormat
	if g := n.group.Load(); g != nil { // The replica file lags.
		h.Version = max(h.GetVersion(), g.Settings().StoreFormat())
	}
	return h
}

func writeHello(conn net.Conn, h *Hello) error {
	_, err := protodelim.MarshalTo(conn, h)
	return err
}

// unbuffered reads no further than it is asked to, since more follows a hello.
type unbuffered struct{ io.Reader }

func (u unbuffered) ReadByte() (byte, error) {
	var b [1]byte
	_, err := io.ReadFull(u.Reader, b[:])
	return b[0], err
}

func (n *Node) readHello(conn net.Conn) (*Hello, error) {
	h := &Hello{}
	if err := (protodelim.UnmarshalOptions{MaxSize: maxHello}).UnmarshalFrom(unbuffered{conn}, h); err != nil {
		return nil, err
	}
	return h, errs.Version("the protocol of node "+h.GetName(), uint64(h.GetVersion()), uint64(n.opts.NewestFormat))
}

// call exchanges hellos with a node, and passes the connection on until ctx ends.
func (n *Node) call(ctx context.Context, address string, h *Hello, use func(net.Conn, *Hello) error) error {
	greeting, cancel := context.WithTimeout(ctx, helloTimeout)
	defer cancel()
	conn, err := n.opts.Dial(greeting, address)
	if err != nil {
		return err
	}
	defer conn.Close()
	hangUp := func() { _ = conn.Close() }
	defer context.AfterFunc(ctx, hangUp)()
	answered := context.AfterFunc(greeting, hangUp)
	err = writeHello(conn, n.introduce(h))
	if err == nil {
		h, err = n.readHello(conn)
	}
	answered()
	if err != nil {
		return err
	}
	return use(conn, h)
}

func (n *Node) greet(ctx context.Context, address string) (*Hello, error) {
	return n.greetWith(ctx, address, &Hello{})
}

func (n *Node) greetWith(ctx context.Context, address string, call *Hello) (answer *Hello, err error) {
	err = n.call(ctx, address, call, func(_ net.Conn, h *Hello) error {
		answer = h
		return nil
	})
	return answer, err
}

// answer is a node's hello, or why there is none.
type answer struct {
	*Hello
	err error
}

func (a answer) inCluster(state *State) bool {
	return a.GetCluster() != nil && a.GetCluster().GetId() == state.GetCluster().GetId()
}

func (n *Node) greetAll(ctx context.Context, members memberList) []answer {
	answers := make([]answer, len(members))
	var calls sync.WaitGroup
	for i, m := range members {
		calls.Go(func() { answers[i].Hello, answers[i].err = n.greet(ctx, m.GetAddress()) })
	}
	calls.Wait()
	return answers
}

// callEach makes the same call to several members at once. The channel gets one answer for each as it arrives, which is
// nil if the call failed. This node answers itself without the network, and does not look in its bucket.
func (g *Group) callEach(ctx context.Context, members memberList, call *Hello) <-chan *Hello {
	answers := make(chan *Hello, len(members))
	for _, m := range members {
		go func() {
			var answer *Hello
			if m.GetId() == g.id {
				g.noteStopMessage(call)
				answer, _ = g.node.describe()
			} else {
				answer, _ = g.node.greetWith(ctx, m.GetAddress(), proto.CloneOf(call))
			}
			answers <- answer
		}()
	}
	return answers
}

// fetch fills p with what another replica's files have at an offset, unverified. The bytes are wanted from the given
// run, so it fails if that replica has another run of the same term.
func (n *Node) fetch(ctx context.Context, address string, p []byte, offset int64, run *lineage.Run) (err error) {
	for ; len(p) > 0 && err == nil; p, offset = p[min(len(p), maxFetch):], offset+maxFetch {
		part := p[:min(len(p), maxFetch)]
		attempt, cancel := context.WithTimeout(ctx, 2*helloTimeout)
		err = n.call(attempt, address, &Hello{ReadPlace: offset, ReadLength: int64(len(part))},
			func(conn net.Conn, h *Hello) error {
				if theirs := lineage.Lineage(h.GetLineage()).OfEpoch(run.GetEpoch()); theirs != nil && !theirs.Is(run) {
					return errs.New(errs.ErrDamaged, "node %s has another history", h.GetName())
				}
				_, err := io.ReadFull(conn, part)
				return err
			})
		cancel()
	}
	return err
}

// Accept serves a connection from another node, which must have proved that it has the cluster's key.
// It returns when the connection has ended.
func (n *Node) Accept(conn net.Conn) {
	defer conn.Close()
	silent := time.AfterFunc(2*helloTimeout, func() { _ = conn.Close() })
	defer silent.Stop()
	call, err := n.readHello(conn)
	reply, g := n.describe()
	if call.GetLookFor() != "" {
		reply.Bucket, reply.HasObject = n.opts.BucketName, n.lookFor(call.GetLookFor())
	}
	if g == nil && call.GetCluster() != nil {
		n.noteCaller(call)
	}
	if call == nil {
		return
	}
	// Even a caller whose format is too new gets a reply, from which it learns why it is refused.
	errReply := writeHello(conn, reply)
	if err != nil || errReply != nil || call.GetCluster().GetId() != reply.GetCluster().GetId() {
		return
	}
	if g != nil {
		g.noteStopMessage(call)
	}
	if g != nil && call.GetAsksForHotPage() {
		g.serveHotPage(conn, call.GetHotCursor())
	}
	if g == nil || call.GetMessagesFor() != g.id {
		n.serveRead(conn, call.GetReadPlace(), call.GetReadLength())
		return
	}
	if inTime := silent.Stop(); !inTime {
		return
	}
	if err := g.listen(conn, call); err == errBadPacket { //nolint:errorlint // It is never wrapped.
		n.warn("dropped a connection", "node", call.GetName(), "error", err)
	}
}

// serveRead sends bytes of the journal's files, if the caller has asked for any. After a failure it asks another node.
func (n *Node) serveRead(conn net.Conn, offset, length int64) {
	if offset < 0 || length <= 0 || length > maxFetch {
		return
	}
	p := make([]byte, length)
	if n.readFiles(p, offset) {
		_, _ = conn.Write(p)
	}
}

func (n *Node) describe() (*Hello, *Group) {
	h, g := n.introduce(&Hello{HasStore: n.opts.HasStore, Base: n.storedBase()}), n.group.Load()
	h.Members, h.Lineage = h.GetBase().GetMembers(), n.storedState().GetLineage()
	h.Stopping = n.stopping.Load()
	if g != nil {
		h.Leads, h.BehindBucket = g.Elected() != nil, g.behindBucket.Load()
		g.mu.Lock()
		defer g.mu.Unlock()
		h.Members, h.Lineage, h.Last = g.members, g.log.lineage, pointOf(g.log.last)
		h.LacksWaiting = g.waiting.lacking
	}
	return h, g
}

func (n *Node) readFiles(p []byte, offset int64) bool {
	n.filesMu.RLock()
	defer n.filesMu.RUnlock()
	return n.files != nil && n.files.Read(p, offset) == nil
}
