// Package auth holds a store's tenants and tokens, and decides what a caller may do.
//
// A Registry has the tenants and the tokens. They change only through the catalog's ops, so they are journaled,
// committed and flushed like disks, but they have no trees. Registry.Authenticate turns a token into a Caller, and
// Caller.Require checks each call's rights. Which disks a token covers is for the catalog to say.
//
// A Tenant is also the only way for its data into the journal, and holds it to its quota.
package auth

import (
	"context"
	"iter"
	"log/slog"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/lockorder"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// DefaultTenant is the name of the tenant that every store has.
const DefaultTenant = "default"

// Config is what a Registry needs.
type Config struct {
	Store     *store.Store
	Reclaimer Reclaimer
	Now       func() time.Time
	Log       *slog.Logger
}

// Registry is a store's tenants and tokens. It is safe for concurrent use.
type Registry struct {
	Config

	mu            lockorder.RWMutex[lockorder.Registry]
	tenants       map[uint64]*Tenant
	tenantsByName map[string]*Tenant // It lacks the tenants that are being removed.
	tokens        map[uint64]*token
	tokensByName  map[string]*token
}

// NewRegistry returns one with no tenants.
func NewRegistry(config Config) *Registry {
	return &Registry{
		Config:  config,
		tenants: map[uint64]*Tenant{}, tenantsByName: map[string]*Tenant{},
		tokens: map[uint64]*token{}, tokensByName: map[string]*token{},
	}
}

// Holds reports whether a catalog entry is of a kind that belongs in a Registry.
func Holds(info *record.Entry) bool {
	return info.GetKind() == record.Kind_KIND_TENANT || info.GetKind() == record.Kind_KIND_TOKEN
}

// Set adds a tenant or a token, or replaces its record. A token whose secret changes loses its sessions.
func (r *Registry) Set(info *record.Entry) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if info.GetKind() == record.Kind_KIND_TENANT {
		r.setTenant(info)
		return nil
	}
	return r.setToken(info)
}

func (r *Registry) setTenant(info *record.Entry) {
	t := r.tenants[info.GetId()]
	if t == nil {
		t = newTenant(r, info)
		r.tenants[info.GetId()] = t
	}
	t.info.Store(info)
	if t.Sealed() {
		r.endCallers(t)
	}
	if info.GetSettings().GetLeaving() {
		r.dropName(t)
	} else {
		r.tenantsByName[info.GetName()] = t
	}
}

// dropName frees a tenant's name, unless another tenant has taken the name since.
func (r *Registry) dropName(t *Tenant) {
	if r.tenantsByName[t.Name()] == t {
		delete(r.tenantsByName, t.Name())
	}
}

func (r *Registry) setToken(info *record.Entry) error {
	tenant := r.tenants[info.GetTenant()]
	if tenant == nil {
		return errs.New(errs.ErrDamaged, "a token belongs to tenant %d, which does not exist", info.GetTenant())
	}
	t := &token{info: info, tenant: tenant}
	old := r.tokens[info.GetId()]
	if old != nil && proto.Equal(old.info.GetToken(), info.GetToken()) {
		t.ended, t.end = old.ended, old.end
	} else {
		if old != nil {
			old.end(errRevoked)
		}
		t.ended, t.end = newTokenContext(r.Store.Lifetime(), info.GetToken())
	}
	if tenant.Sealed() {
		t.end(errs.ErrMoved)
	}
	r.tokens[info.GetId()], r.tokensByName[info.GetName()] = t, t
	return nil
}

// Remove drops a tenant, or drops a token and ends its sessions. It does nothing for any other id.
func (r *Registry) Remove(id uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if t := r.tenants[id]; t != nil {
		r.dropName(t)
		delete(r.tenants, id)
		t.Close()
		t.endVisitsSoon()
	}
	if t := r.tokens[id]; t != nil {
		delete(r.tokensByName, t.info.GetName())
		delete(r.tokens, id)
		t.end(errRevoked)
	}
}

// Len counts the tenants and the tokens.
func (r *Registry) Len() int {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return len(r.tenants) + len(r.tokens)
}

// Find returns the record of a tenant or a token, and the tenant that it is or belongs to. Both are nil for any other
// id.
func (r *Registry) Find(id uint64) (*record.Entry, *Tenant) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if t := r.tenants[id]; t != nil {
		return t.Info(), t
	}
	if t := r.tokens[id]; t != nil {
		return t.info, t.tenant
	}
	return nil, nil
}

// Tenant returns the tenant with an id, or nil.
func (r *Registry) Tenant(id uint64) *Tenant {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.tenants[id]
}

// TenantNamed returns the tenant with a name, or nil.
func (r *Registry) TenantNamed(name string) *Tenant {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.tenantsByName[name]
}

// FindTenant returns a tenant to an administrator, and refuses anyone else.
func (r *Registry) FindTenant(ctx context.Context, caller *Caller, name string) (*Tenant, error) {
	if err := caller.Require(ctx, MayAdminister); err != nil {
		return nil, err
	}
	t := r.TenantNamed(name)
	if t == nil {
		return nil, errs.New(errs.ErrNotFound, "there is no tenant %.80q", name)
	}
	if !t.Served() {
		return nil, errs.ErrMoved
	}
	return t, nil
}

// Tenants returns the tenants in order of name, without those that are being removed or are not served.
func (r *Registry) Tenants() (tenants []*Tenant) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for _, name := range slices.Sorted(maps.Keys(r.tenantsByName)) {
		if t := r.tenantsByName[name]; t.Served() {
			tenants = append(tenants, t)
		}
	}
	return tenants
}

// TokenNamed returns the record of the token with a public id, or nil.
func (r *Registry) TokenNamed(name string) *record.Entry {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if t := r.tokensByName[name]; t != nil {
		return t.info
	}
	return nil
}

// Tokens yields the record of every token. The registry is locked meanwhile, so the loop must not call it.
func (r *Registry) Tokens() iter.Seq[*record.Entry] {
	return func(yield func(*record.Entry) bool) {
		r.mu.RLock()
		defer r.mu.RUnlock()
		for _, t := range r.tokens {
			if !yield(t.info) {
				return
			}
		}
	}
}
