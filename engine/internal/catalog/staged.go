package catalog

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"iter"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// A staged entry holds a tree that is on its way to or from another store. It has no name, so no user can see it, but
// unlike other nameless entries it outlasts a restart.

const (
	// StagingFormat is the first storage format that has staged entries.
	StagingFormat = 2
	// ResumeWindow is how long the trees of an interrupted push are kept, unless their room is needed.
	ResumeWindow = 24 * time.Hour
)

// Identity is what an entry has in common with its copies in other stores. Two checkpoints or staged entries with the
// same identity have the same items in their trees.
type Identity [16]byte

// NewIdentity returns a random one.
func NewIdentity() (id Identity) {
	rand.Read(id[:])
	return id
}

// ParseIdentity converts an identity from a record or a message. Anything else gives the zero Identity.
func ParseIdentity(b []byte) Identity {
	if len(b) != len(Identity{}) {
		return Identity{}
	}
	return Identity(b)
}

// Bytes is the inverse of ParseIdentity.
func (id Identity) Bytes() []byte {
	if id == (Identity{}) {
		return nil
	}
	return id[:]
}

// IdentityOf returns an entry's identity. The time is part of it because a restored store can give an id out again.
func (c *Catalog) IdentityOf(info *record.Entry) Identity {
	if len(info.GetIdentity()) > 0 {
		return ParseIdentity(info.GetIdentity())
	}
	journal := c.Store.Position().Epoch.ID()
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %d %d", journal, info.GetId(), info.GetCreatedUnixNano()))
	return Identity(sum[:len(Identity{})])
}

// Stage has the op add a staged entry to a tenant, and returns its record to fill in. It gets a copy of the source's
// tree, if there is a source.
func (ch *Change) Stage(tenant *auth.Tenant, identity Identity, source *Entry) *record.Entry {
	ch.newestID++
	info := &record.Entry{
		Id: ch.newestID, Tenant: tenant.ID(), Kind: record.Kind_KIND_FILES, CreatedUnixNano: ch.Now,
		Identity: identity.Bytes(), Staging: &record.Staging{},
	}
	put := &record.Put{Entry: info}
	if source != nil {
		put.CopyOf = source.ID()
	}
	ch.Op.Puts = append(ch.Op.Puts, put)
	return info
}

// AllowSharing has the op record that a tenant's trees may refer to the data of images.
func (ch *Change) AllowSharing(t *auth.Tenant) {
	if t.Settings().GetSelfContained() {
		ch.EditTenant(t).SelfContained = false
	}
}

// EditTenant has the op change a tenant's settings, and returns the copy to change.
func (ch *Change) EditTenant(t *auth.Tenant) *record.Settings {
	info := proto.CloneOf(t.Info())
	if info.GetSettings() == nil {
		info.Settings = &record.Settings{}
	}
	ch.Put(info)
	return info.GetSettings()
}

// idleStaged yields the trees of a tenant's interrupted pushes, oldest first. It needs the catalog locked.
func (c *Catalog) idleStaged(tenant uint64) iter.Seq[*Entry] {
	return func(yield func(*Entry) bool) {
		for e := range c.queued(tenant, stagedQueue) {
			if !e.Held() && !yield(e) {
				return
			}
		}
	}
}

// PurgeExpiredStaged purges some of the trees of the pushes that nobody has resumed in time.
func (c *Catalog) PurgeExpiredStaged(nowUnixNano int64) error {
	_, err := c.purge("the push was not resumed within a day", func() (due []*Entry) {
		for e := range c.idleStaged(everyTenant) {
			if !e.Info().IsExpired(nowUnixNano) || len(due) == MaxRemovesPerOp {
				break
			}
			due = append(due, e)
		}
		return due
	})
	return err
}
