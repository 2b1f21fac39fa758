// Package lockorder states the order in which the engine's large locks are taken, and checks it in test builds.
//
// Each such lock has a rank. A goroutine may wait for a lock only while all the locks that it holds have lower ranks,
// so it never holds two of one rank. With the build tag "lockorder" a goroutine that breaks this rule panics, whether
// or not it would have deadlocked this time. Without the tag, the mutexes are those of package sync.
//
// A lock with no rank is a leaf: its holder waits for no ranked lock.
package lockorder

// Rank is a lock's position in the order. The ranks are types, so that a mutex's zero value is ready to use.
type Rank interface{ position() int }

// The ranks, from the first that a goroutine takes to the last.
type (
	// Quota is held while a tenant's usage is counted again.
	Quota struct{}
	// HostSpace is held while space on the host's disk is freed.
	HostSpace struct{}
	// Clean is held while the bucket is cleaned.
	Clean struct{}
	// TenantFlush is held while a tenant's own bucket is flushed.
	TenantFlush struct{}
	// Flush is held while the server's bucket is flushed.
	Flush struct{}
	// Commit is held while a commit runs.
	Commit struct{}
	// Freeze is held to keep a commit from freezing the trees.
	Freeze struct{}
	// Writer is held while one of a volume's writers waits for the previous writer's sync.
	Writer struct{}
	// Volume is held while a volume's tree is read or edited.
	Volume struct{}
	// Barrier is held while an op is appended to the journal and applied.
	Barrier struct{}
	// Catalog is held while the catalog's tables are used.
	Catalog struct{}
	// Registry is held while the tables of tenants and tokens are used.
	Registry struct{}
)

func (Quota) position() int       { return 1 }
func (HostSpace) position() int   { return 2 }
func (Clean) position() int       { return 3 }
func (TenantFlush) position() int { return 4 }
func (Flush) position() int       { return 5 }
func (Commit) position() int      { return 6 }
func (Freeze) position() int      { return 7 }
func (Writer) position() int      { return 8 }
func (Volume) position() int      { return 9 }
func (Barrier) position() int     { return 10 }
func (Catalog) position() int     { return 11 }
func (Registry) position() int    { return 12 }
