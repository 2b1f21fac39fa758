package engine

import "github.com/coppicefs/coppice/internal/errs"

func (a *account) countLeases(n int64) {
	a.heldLeases.Add(n)
	a.e.heldLeases.Add(n)
}

// checkLeaseRoom keeps the last eighth of the server's leases for tenants that hold few, and for administrators.
// It needs the locks of lockToOpen.
func (a *Access) checkLeaseRoom(d *entry, opts LeaseOptions) error {
	total, own, limit := a.e.heldLeases.Load(), d.account.heldLeases.Load(), a.e.opts.maxHeldLeases()
	switch {
	case opts.Force && d.hasLeasedWriter(): // whose place it takes
	case total >= limit:
		return errs.New(ErrTooLarge, "this memory budget holds at most %d remote mounts and attachments; end some, or raise it", limit)
	case total >= limit-limit/8 && own >= limit/64 && !a.Admin():
		return errs.New(ErrTooLarge, "the server is nearly full of remote mounts and attachments, and this tenant has %d; end some", own)
	}
	return nil
}

func (d *entry) hasLeasedWriter() bool {
	for _, s := range d.sessions {
		if s.lease != nil && !s.readOnly {
			return true
		}
	}
	return false
}
