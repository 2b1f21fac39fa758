package replica

import (
	"context"
	"time"

	"github.com/coppicefs/coppice/internal/errs"
)

// This file is what nodes tell each other about their buckets.

// RequireSameBucket returns once a majority of the voters have found a new object in their own buckets. A name would
// not do: one bucket may have several, and a copy of it may have the same. It fails if the leader or a majority lacks
// the object. put stores that object anew, and returns its key.
func (g *Group) RequireSameBucket(ctx context.Context, put func(context.Context) (string, error)) error {
	n := g.node
	const keyLife = time.Minute // far less than the owner lets such an object lie
	var key string
	var stored time.Time
	for ; ; sleep(ctx, joinInterval) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if time.Since(stored) > keyLife {
			var err error
			key, err = put(ctx)
			if err != nil {
				return err
			}
			stored = time.Now()
		}
		if same, err := g.askForObject(ctx, key); same || err != nil {
			return err
		}
		if time.Since(stored) > 2*helloTimeout {
			n.warn("this node cannot lead until most of the cluster has confirmed that it has the same bucket")
			sleep(ctx, time.Second)
		}
	}
}

// askForObject returns as soon as the answers decide it, so that a node which is down does not hold it up.
func (g *Group) askForObject(ctx context.Context, key string) (same bool, err error) {
	n := g.node
	voters := g.voters()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	answers := g.callEach(ctx, voters, &Hello{LookFor: key})
	var found, lacking int
	for range voters {
		switch a := <-answers; {
		case a.GetCluster().GetId() != g.cluster.GetId():
		case a.GetHasObject(), a.GetInstance() == n.instance, a.newestFormat() == 1: // Release 1 cannot look.
			found++
		case a.HasObject != nil:
			lacking++
			if a.GetLeads() || lacking > len(voters)/2 {
				return false, errs.New(errs.ErrInvalid, "%s is not the bucket that the cluster uses, though it may "+
					"be an old copy of it; give node %s the --bucket of node %s, which is %s",
					n.opts.BucketName, n.opts.Name, a.GetName(), a.GetBucket())
			}
			n.warn("two nodes have different buckets; every node needs the same --bucket",
				"bucket", n.opts.BucketName, "other_node", a.GetName(), "other_bucket", a.GetBucket())
		}
		if found > len(voters)/2 {
			return true, nil
		}
	}
	return false, nil
}

// lookFor returns nil if the bucket does not say in time.
func (n *Node) lookFor(key string) *bool {
	ctx, cancel := context.WithTimeout(context.Background(), helloTimeout*3/4)
	defer cancel()
	found, err := n.host.HasObject(ctx, key)
	if err != nil {
		return nil
	}
	return &found
}

// SetBehindBucket says whether the bucket holds anything that the log lacks.
func (g *Group) SetBehindBucket(behind bool) { g.behindBucket.Store(behind) }

// checkBehindBucket fails if no voter could ever lead, since all of them are behind the bucket.
func (n *Node) checkBehindBucket(g *Group, state *State, members memberList, answers []answer) error {
	if !g.behindBucket.Load() {
		return nil
	}
	const remedy = "start one node with --alone, which goes on from the bucket, and grow the cluster from that " +
		"one and empty data directories. --alone --read-only shows what a node holds"
	for i, a := range answers {
		if !members[i].GetVotes() || a.GetBehindBucket() && a.inCluster(state) {
			continue
		}
		if a.err != nil {
			n.warn("the bucket is newer than this node's journal, so it waits for a node that is up to date. If "+
				"there is none, "+remedy, "waiting_for", members[i].GetName())
		}
		return nil
	}
	return errs.New(errs.ErrFenced, "%s is newer than the journal of every node, as it is when they have all been "+
		"restored from backups, and none of them may overwrite it; %s", n.opts.BucketName, remedy)
}
