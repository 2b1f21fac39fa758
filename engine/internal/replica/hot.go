package replica

import (
	"context"
	"io"
	"net"

	"github.com/coppicefs/coppice/internal/errs"
)

// This file carries the leader's list of what is read most to the followers, which ask for it a page at a time. Pages
// and cursors mean nothing here. They travel outside Raft, since losing one costs nothing but a colder start.

// HotPages returns the page that follows a cursor.
type HotPages func(cursor []byte) []byte

// ShareHotPages sets what answers followers while this node leads.
func (g *Group) ShareHotPages(pages HotPages) { g.hotPages.Store(&pages) }

// FetchHotPage asks the leader for a page of at most so many bytes. A leader of release 1 sends an empty one.
func (g *Group) FetchHotPage(ctx context.Context, cursor []byte, maxBytes int64) (page []byte, err error) {
	g.mu.Lock()
	leader := g.peers[g.leader]
	g.mu.Unlock()
	if leader == nil {
		return nil, errs.New(errs.ErrUnavailable, "no other node leads the cluster")
	}
	ctx, cancel := context.WithTimeout(ctx, 2*helloTimeout)
	defer cancel()
	call := &Hello{AsksForHotPage: true, HotCursor: cursor}
	err = g.node.call(ctx, leader.member.GetAddress(), call, func(conn net.Conn, answer *Hello) error {
		if answer.GetCluster().GetId() != g.cluster.GetId() {
			return errs.New(errs.ErrUnavailable, "node %s is in another cluster", answer.GetName())
		}
		page, err = io.ReadAll(io.LimitReader(conn, maxBytes))
		return err
	})
	return page, err
}

// serveHotPage answers a follower that has asked for a page. After a failure the follower asks again.
func (g *Group) serveHotPage(conn net.Conn, cursor []byte) {
	if pages := g.hotPages.Load(); pages != nil && g.Elected() != nil {
		_, _ = conn.Write((*pages)(cursor))
	}
}
