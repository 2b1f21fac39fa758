package catalog

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// A receipt says that a request has taken effect, so that a repeat of the request does not. It is part of the request's
// own op, so no crash keeps one without the other. Each tenant keeps its own receipts, and so cannot push out
// another's.
const (
	MaxReceipts     = 1024
	ReceiptTime     = time.Hour
	receiptKeyBytes = 16
	// TransitTime allows for a repeat's last journey, which the age that its sender states cannot include.
	TransitTime = 250 * time.Millisecond
)

// Receipt is what a request made or changed, as that is now. It lacks whatever has been removed since.
type Receipt struct {
	Disks []Disk
	// Checkpoint is the one that the request made. For a rollback, Target is the one that it returned to.
	Checkpoint, Target Checkpoint
	Tenant             Tenant
	Token              Token
}

type receiptKey struct{}

// pendingReceipt is in the context of a request that Once runs.
type pendingReceipt struct {
	key []byte
	// tooLate is set if the receipt of an earlier attempt would have been dropped by now.
	tooLate bool
}

var errTooLate = errs.New(errs.ErrStale, "the request may or may not have taken effect: "+
	"it was first sent too many changes ago to tell, so look before you make it again")

// Once runs a request that makes at most one change, unless the caller has made that change under the same id already.
// It then returns a Receipt instead. Age is how long ago the request was first sent.
func (c *Catalog) Once(
	ctx context.Context, caller *auth.Caller, id string, age time.Duration, request func(context.Context) error,
) (*Receipt, error) {
	age += min(age, TransitTime)
	firstSent := c.Now().Add(-age).UnixNano()
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %d %s", c.requester(caller), caller.Tenant().Info().StableID(), id))
	release, err := c.lockRequest(ctx, sum)
	if err != nil {
		return nil, err
	}
	defer release()

	key := sum[:receiptKeyBytes]
	found, droppedSince := c.findReceipt(caller, key, firstSent)
	if found == nil {
		tooLate := age >= ReceiptTime || age > 0 && droppedSince
		return nil, request(context.WithValue(ctx, receiptKey{}, pendingReceipt{key, tooLate}))
	}
	if err := caller.Check(ctx); err != nil {
		return nil, err
	}
	receipt := c.describeReceipt(caller, found)
	return receipt, c.Store.SyncAll() // The first attempt's sync may have failed.
}

// requester returns the number that tells a caller's request ids from others', and that outlasts a move of its tenant.
// An administrator is the operator at the destination, so in a store that can move tenants they are all one.
func (c *Catalog) requester(caller *auth.Caller) uint64 {
	if caller.Admin() && c.Store.Format() >= StagingFormat {
		return 0
	}
	return caller.Token().StableID()
}

// lockRequest waits until no other attempt at a request is running.
func (c *Catalog) lockRequest(ctx context.Context, request [sha256.Size]byte) (release func(), err error) {
	done := make(chan struct{})
	for {
		other, running := c.requests.LoadOrStore(request, done)
		if !running {
			return func() {
				c.requests.Delete(request)
				close(done)
			}, nil
		}
		select {
		case <-other.(chan struct{}):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// findReceipt returns the receipt with a key, or nil. It also reports whether receipts from after a time may have been
// dropped to make room.
func (c *Catalog) findReceipt(caller *auth.Caller, key []byte, since int64) (_ *record.Receipt, droppedSince bool) {
	c.RLock()
	defer c.RUnlock()
	ns := c.namespaces[receiptKeeper(caller)]
	if ns == nil { // The caller's tenant was just removed.
		return nil, false
	}
	for _, r := range ns.receipts {
		if bytes.Equal(r.GetKey(), key) {
			return r, false
		}
	}
	return nil, len(ns.receipts) == MaxReceipts && ns.receipts[0].GetUnixNano() >= since
}

// WithoutReceipt returns the context for a change that only prepares the request's own, and is harmless to repeat.
func WithoutReceipt(ctx context.Context) context.Context {
	return context.WithValue(ctx, receiptKey{}, nil)
}

func requireNoLostReceipt(ctx context.Context) error {
	if pending, _ := ctx.Value(receiptKey{}).(pendingReceipt); pending.tooLate {
		return errTooLate
	}
	return nil
}

// receiptKeeper returns the tenant that keeps a caller's receipts. For an administrator that is the default tenant,
// since an administrator's request may remove any other.
func receiptKeeper(caller *auth.Caller) uint64 {
	if caller.Admin() {
		return record.DefaultTenant
	}
	return caller.Tenant().ID()
}

// addReceipt gives the op a receipt, if Once is running its request. The receipt has the ids of the first and the last
// entry that the op puts, or for a rollback the ids of the saved checkpoint and of the target.
func (ch *Change) addReceipt(ctx context.Context) {
	pending, once := ctx.Value(receiptKey{}).(pendingReceipt)
	if !once {
		return
	}
	r := &record.Receipt{Tenant: receiptKeeper(ch.caller), Key: pending.key, UnixNano: ch.Now}
	switch rollback, puts := ch.Op.GetRollback(), ch.Op.GetPuts(); {
	case rollback != nil:
		r.First, r.Last = rollback.GetBefore(), rollback.GetAfter()
	case len(puts) > 0:
		r.First, r.Last = puts[0].GetEntry().GetId(), puts[len(puts)-1].GetEntry().GetId()
	}
	ch.Op.Receipt = r
}

// keepReceipt is part of apply. The receipt may be nil.
func (c *Catalog) keepReceipt(r *record.Receipt) {
	ns := c.namespaces[r.GetTenant()]
	if ns == nil {
		return
	}
	isOld := func(kept *record.Receipt) bool { return r.GetUnixNano()-kept.GetUnixNano() > int64(ReceiptTime) }
	for len(ns.receipts) >= MaxReceipts || len(ns.receipts) > 0 && isOld(ns.receipts[0]) {
		ns.receipts = ns.receipts[1:]
	}
	ns.receipts = append(ns.receipts, r)
	c.Volumes.MarkChanged(r.GetTenant())
}

func (c *Catalog) describeReceipt(caller *auth.Caller, r *record.Receipt) *Receipt {
	c.Lock()
	defer c.Unlock()
	receipt := &Receipt{}
	if target := c.Visible(r.GetLast()); r.GetLast() < r.GetFirst() && target != nil && target.IsCheckpoint() {
		receipt.Target = c.DescribeCheckpoint(caller, target)
	}
	for id := r.GetFirst(); id <= max(r.GetFirst(), r.GetLast()); id++ {
		e := c.Visible(id)
		info, tenant := c.Registry.Find(id)
		switch {
		case info.GetKind() == record.Kind_KIND_TENANT:
			receipt.Tenant = c.DescribeTenant(tenant)
		case info.GetKind() == record.Kind_KIND_TOKEN:
			receipt.Token = c.DescribeToken(info)
		case e == nil || !e.Info().HoldsFiles():
		case e.IsCheckpoint():
			receipt.Checkpoint = c.DescribeCheckpoint(caller, e)
		default:
			receipt.Disks = append(receipt.Disks, c.DescribeDisk(caller, e))
		}
	}
	return receipt
}
