package engine

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// A change to the catalog carries its receipt in its own op, so no crash keeps one without the other.
// Each tenant keeps its own, so that it cannot push out another's.
const (
	maxReceipts     = 1024
	receiptTime     = time.Hour
	receiptKeyBytes = 16
	// transitTime allows for a repeat's last journey, which its age cannot include.
	transitTime = 250 * time.Millisecond
)

// Receipt is what a request made or changed, as that is now. It lacks whatever has been removed since.
type Receipt struct {
	Disks []Disk
	// Checkpoint is the one that it made. For a rollback, Target is the one that it returned to.
	Checkpoint, Target Checkpoint
	Tenant             Tenant
	Token              Token
}

type receiptKey struct{}

// pendingReceipt is in the context of a request that Once runs.
type pendingReceipt struct {
	key []byte
	// tooLate is set if an earlier try's receipt would have been dropped by now.
	tooLate bool
}

var errTooLate = errs.New(ErrStale,
	"the request may or may not have taken effect: it was first sent too many changes ago to tell, so look before you make it again")

// Once runs a request that makes at most one change to the catalog, with the context that it is given. If
// this caller has made that change under the same id, even before a restart, it returns a Receipt instead.
// A request that failed leaves none. It remembers a tenant's last 1,024 ids for an hour, so it is told how long
// ago the request was first sent. If ids that are as recent have been dropped, the change fails with ErrStale.
func (a *Access) Once(ctx context.Context, id string, age time.Duration, request func(context.Context) error) (_ *Receipt, err error) {
	age += min(age, transitTime)
	firstSent := a.e.opts.now().Add(-age).UnixNano()
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %d %s", a.token.GetId(), a.tenant, id))
	key, done := sum[:receiptKeyBytes], make(chan struct{})
	for {
		other, busy := a.e.catalog.requests.LoadOrStore(sum, done)
		if !busy {
			break
		}
		select {
		case <-other.(chan struct{}):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	defer close(done)
	defer a.e.catalog.requests.Delete(sum)

	a.e.mu.RLock()
	kept := a.receiptKeeper().receipts
	var first *record.Receipt
	if i := slices.IndexFunc(kept, func(r *record.Receipt) bool { return bytes.Equal(r.GetKey(), key) }); i >= 0 {
		first = kept[i]
	}
	tooLate := age >= receiptTime || age > 0 && len(kept) == maxReceipts && kept[0].GetUnixNano() >= firstSent
	a.e.mu.RUnlock()
	if first == nil {
		return nil, request(context.WithValue(ctx, receiptKey{}, pendingReceipt{key, tooLate}))
	} else if err := a.valid(ctx); err != nil {
		return nil, err
	}
	receipt := a.describeReceipt(first)
	return receipt, a.e.store.SyncAll() // the first try's sync may have failed
}

// withoutReceipt is for a change that only prepares the request's own, and is harmless to repeat.
func withoutReceipt(ctx context.Context) context.Context {
	return context.WithValue(ctx, receiptKey{}, nil)
}

func requireNoLostReceipt(ctx context.Context) error {
	if pending, _ := ctx.Value(receiptKey{}).(pendingReceipt); pending.tooLate {
		return errTooLate
	}
	return nil
}

// receiptKeeper is the default tenant for an administrator, whose request may remove any other.
func (a *Access) receiptKeeper() *entry {
	if a.Admin() {
		return a.e.account.tenant
	}
	return a.account.tenant
}

func (a *Access) addReceipt(ctx context.Context, c *catalogChange) {
	pending, once := ctx.Value(receiptKey{}).(pendingReceipt)
	if !once {
		return
	}
	r := &record.Receipt{Tenant: a.receiptKeeper().id(), Key: pending.key, UnixNano: c.now}
	if rollback, puts := c.op.GetRollback(), c.op.GetPuts(); rollback != nil {
		r.First, r.Last = rollback.GetBefore(), rollback.GetAfter()
	} else if len(puts) > 0 {
		r.First, r.Last = puts[0].GetEntry().GetId(), puts[len(puts)-1].GetEntry().GetId()
	}
	c.op.Receipt = r
}

// keepReceipt is part of apply.
func (c *catalog) keepReceipt(r *record.Receipt) {
	t := c.byID[r.GetTenant()]
	if t == nil {
		return
	}
	for len(t.receipts) >= maxReceipts || len(t.receipts) > 0 && r.GetUnixNano()-t.receipts[0].GetUnixNano() > int64(receiptTime) {
		t.receipts = t.receipts[1:]
	}
	t.receipts = append(t.receipts, r)
	c.markChanged(t.id())
}

func (a *Access) describeReceipt(r *record.Receipt) *Receipt {
	a.e.mu.Lock() // which stands for every disk's own
	defer a.e.mu.Unlock()
	c, receipt := &a.e.catalog, &Receipt{}
	if target := c.visible(r.GetLast()); r.GetLast() < r.GetFirst() && target != nil && target.info.Load().GetDisk() != 0 {
		receipt.Target = a.describeCheckpoint(target)
	}
	for id := r.GetFirst(); id <= max(r.GetFirst(), r.GetLast()); id++ {
		d := c.visible(id)
		if d == nil {
			continue
		}
		switch info := d.info.Load(); {
		case info.GetKind() == record.Kind_KIND_TENANT:
			receipt.Tenant = c.describeTenant(d)
		case info.GetKind() == record.Kind_KIND_TOKEN:
			receipt.Token = c.describeToken(info)
		case !holdsFiles(info):
		case info.GetDisk() != 0:
			receipt.Checkpoint = a.describeCheckpoint(d)
		default:
			receipt.Disks = append(receipt.Disks, a.describeLocked(d))
		}
	}
	return receipt
}
