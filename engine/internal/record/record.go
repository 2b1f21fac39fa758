// Package record defines what the journal's op and commit records, the index's catalog and the
// bucket's manifests hold.
// They are protocol buffers, so a later release can add fields; it raises Version when an older
// release must not ignore them.
package record

import (
	"cmp"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// Version is written in every message that lies inside a store.
	Version = 1
	// NewestFormat is the latest format of a store as a whole. The structures through which a store is opened
	// carry its format, so an older release refuses the store before it reads any field that it would misread.
	NewestFormat = 2
)

// DefaultTenant is the id of the tenant that exists even where it is not stored.
const DefaultTenant = 1

// Versioned is a message that is stored by itself.
type Versioned interface {
	proto.Message
	GetVersion() uint32
}

// Decode fills m from b, and refuses a newer version.
func Decode(b []byte, m Versioned) error {
	what := "a stored " + string(m.ProtoReflect().Descriptor().Name()) + " record"
	if err := proto.Unmarshal(b, m); err != nil {
		return errs.New(errs.ErrDamaged, "%s is malformed: %w", what, err)
	}
	return errs.Version(what, uint64(m.GetVersion()), NewestFormat)
}

// NewRange converts a journal range.
func NewRange(r address.Range) *Range {
	return &Range{Epoch: uint64(r.Epoch), Offset: r.Offset, Length: r.Len, Account: uint64(r.Account)}
}

// Journal is the inverse of NewRange.
func (r *Range) Journal() address.Range {
	addr := address.Addr{
		Epoch: address.Epoch(r.GetEpoch()), Offset: r.GetOffset(), Account: address.Account(r.GetAccount()),
	}
	return address.Range{Addr: addr, Len: r.GetLength()}
}

// NewAddr converts a journal address.
func NewAddr(a address.Addr) *Addr { return &Addr{Epoch: uint64(a.Epoch), Offset: a.Offset} }

// Journal is the inverse of NewAddr.
func (a *Addr) Journal() address.Addr {
	return address.Addr{Epoch: address.Epoch(a.GetEpoch()), Offset: a.GetOffset()}
}

// These are short names for the lanes.
const (
	Data  = Lane_LANE_DATA
	Nodes = Lane_LANE_NODES
)

// Lanes lists all lanes.
var Lanes = [...]Lane{Data, Nodes}

// Partition is the bytes of one lane that belong in one bucket. No pack holds two partitions.
type Partition struct {
	Home address.Home
	Lane Lane
}

// Partition returns the partition that a pack holds part of.
func (p *Pack) Partition() Partition { return Partition{address.Home(p.GetHome()), p.GetLane()} }

// TenantID returns the id of the tenant that an entry is, or belongs to.
func (e *Entry) TenantID() uint64 {
	if e.GetKind() == Kind_KIND_TENANT {
		return e.GetId()
	}
	return e.GetTenant()
}

// StableID returns an id that stays the same when the entry's tenant moves. For a checkpoint it is its disk's.
func (e *Entry) StableID() uint64 { return cmp.Or(e.GetFirstId(), e.GetDisk(), e.GetId()) }

// IsSealed reports whether an entry has been put aside for the last step of its tenant's move.
func (e *Entry) IsSealed() bool { return e.GetStaging().GetSealed() != nil }

// IsDeleted reports whether a disk or a checkpoint has been deleted, and can still be restored.
func (e *Entry) IsDeleted() bool { return e.GetDeletedUnixNano() != 0 }

// HoldsFiles reports whether an entry is a disk or a checkpoint.
func (e *Entry) HoldsFiles() bool {
	return e.GetKind() == Kind_KIND_FILES || e.GetKind() == Kind_KIND_BLOCK
}

// IsExpired reports whether an entry's time to live has run out.
func (e *Entry) IsExpired(nowUnixNano int64) bool {
	return e.GetExpiresUnixNano() != 0 && e.GetExpiresUnixNano() <= nowUnixNano
}

// Time converts a stored time, in which zero stands for none.
func Time(unixNano int64) time.Time {
	if unixNano == 0 {
		return time.Time{}
	}
	return time.Unix(0, unixNano)
}

// NewPosition converts a journal position.
func NewPosition(p address.Position) *Position {
	return &Position{Epoch: uint64(p.Epoch), Byte: p.Byte, Ops: p.Ops}
}

// Journal is the inverse of NewPosition.
func (p *Position) Journal() address.Position {
	return address.Position{Epoch: address.Epoch(p.GetEpoch()), Byte: p.GetByte(), Ops: p.GetOps()}
}
