package journal

import "github.com/coppicefs/coppice/internal/disk/address"

// These are the types of package address, under the names by which the journal's users know them.
type (
	ID       = address.ID
	Epoch    = address.Epoch
	Addr     = address.Addr
	Range    = address.Range
	Position = address.Position
	Account  = address.Account
	Home     = address.Home
)

// Last is past every address.
var Last = address.Last

// NewAccount returns a tenant's Account.
func NewAccount(tenant uint64, ownBucket bool) Account { return address.NewAccount(tenant, ownBucket) }
