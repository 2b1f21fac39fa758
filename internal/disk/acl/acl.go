// Package acl reads and writes POSIX access control lists, in the form that Linux gives them as extended attributes.
//
// Three entries of a file's ACL are also the three groups of bits in its mode: those of the owner, of others, and of
// the mask. An ACL that names no user or group may have no mask, and the entry of the owning group then takes its
// place.
package acl

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/coppicefs/coppice/internal/errs"
)

// Tag says whom an entry is for.
type Tag uint16

// These are the tags, in the order in which an ACL lists them.
const (
	Owner Tag = 1 << iota
	User
	OwningGroup
	Group
	Mask
	Other
)

// Entry gives some users their permissions.
type Entry struct {
	Tag Tag
	// Permissions are 4 to read, 2 to write and 1 to execute.
	Permissions uint16
	// ID is that of a User or a Group. It is NoID with the other tags.
	ID uint32
}

// NoID is the ID of an entry that names nobody.
const NoID = ^uint32(0)

// ACL is a list of entries. The nil ACL is no ACL.
type ACL []Entry

// MaxEntries is the most entries that a disk stores in one ACL, which then still fits in an item of its tree.
const MaxEntries = 127

const (
	version               = 2
	headerSize, entrySize = 4, 8
	allPermissions        = 0o7
	modeBits              = 0o777
)

// Parse reads an attribute's value, and fails with ErrInvalid unless Linux would accept it.
func Parse(value []byte) (ACL, error) {
	if len(value)%entrySize != headerSize || binary.LittleEndian.Uint32(value) != version {
		return nil, errs.New(errs.ErrInvalid, "the value is not a POSIX ACL")
	}
	var entries []Entry
	for b := range slices.Chunk(value[headerSize:], entrySize) {
		entries = append(entries, Entry{
			Tag:         Tag(binary.LittleEndian.Uint16(b)),
			Permissions: binary.LittleEndian.Uint16(b[2:]),
			ID:          binary.LittleEndian.Uint32(b[4:]),
		})
	}
	return New(entries)
}

// New makes an ACL of entries in any order, and fails with ErrInvalid unless Linux would accept it.
func New(entries []Entry) (ACL, error) {
	a := ACL(slices.Clone(entries))
	var seen Tag
	for i, e := range a {
		named := e.Tag == User || e.Tag == Group
		known := named || e.Tag == Owner || e.Tag == OwningGroup || e.Tag == Mask || e.Tag == Other
		switch {
		case !known || e.Permissions > allPermissions || named && e.ID == NoID:
			return nil, errs.New(errs.ErrInvalid, "entry %d of the ACL is not valid", i+1)
		case !named && seen&e.Tag != 0:
			return nil, errs.New(errs.ErrInvalid, "entry %d of the ACL repeats an earlier one", i+1)
		case !named:
			a[i].ID = NoID
		}
		seen |= e.Tag
	}
	required := Owner | OwningGroup | Other
	if seen&(User|Group) != 0 {
		required |= Mask
	}
	if seen&required != required {
		return nil, errs.New(errs.ErrInvalid,
			"an ACL needs entries for the owner, the group and others, and a mask if it names anybody")
	}
	slices.SortStableFunc(a, func(x, y Entry) int { return cmp.Or(cmp.Compare(x.Tag, y.Tag), cmp.Compare(x.ID, y.ID)) })
	return a, nil
}

// Encode returns the value of the ACL's attribute.
func (a ACL) Encode() []byte {
	value := binary.LittleEndian.AppendUint32(make([]byte, 0, headerSize+entrySize*len(a)), version)
	for _, e := range a {
		value = binary.LittleEndian.AppendUint16(value, uint16(e.Tag))
		value = binary.LittleEndian.AppendUint16(value, e.Permissions)
		value = binary.LittleEndian.AppendUint32(value, e.ID)
	}
	return value
}

// IsExtended reports whether the ACL says more than a mode can.
func (a ACL) IsExtended() bool { return len(a) > 3 }

// modeEntries returns the entries that are also in a mode, from its lowest bits up. The ACL must not be nil.
func (a ACL) modeEntries() [3]*Entry {
	return [...]*Entry{&a[len(a)-1], &a[len(a)-2], &a[0]} // The last but one is the mask, or else the owning group.
}

// ApplyTo returns a mode with the permissions that the ACL gives it. The ACL must not be nil.
func (a ACL) ApplyTo(mode uint32) uint32 {
	mode &^= modeBits
	for i, e := range a.modeEntries() {
		mode |= uint32(e.Permissions) << (3 * i)
	}
	return mode
}

// WithMode returns the ACL as it is after a chmod.
func (a ACL) WithMode(mode uint32) ACL {
	if a == nil {
		return nil
	}
	a = slices.Clone(a)
	for i, e := range a.modeEntries() {
		e.Permissions = uint16(mode>>(3*i)) & allPermissions
	}
	return a
}

// SafeMode narrows the mode of a file with this ACL, so that nobody gains access if the ACL is lost. The group bits are
// the mask, which may allow more than the group had, and whoever the ACL names may have had less than others.
func (a ACL) SafeMode(mode uint32) uint32 {
	if !a.IsExtended() {
		return mode
	}
	other, mask := a.modeEntries()[0].Permissions, a.modeEntries()[1].Permissions
	group := mask
	for _, e := range a {
		switch e.Tag {
		case OwningGroup:
			group &= e.Permissions
		case User: // The user may or may not be in the file's group.
			group &= e.Permissions
			other &= e.Permissions & mask
		case Group: // Its members who are also in the file's group had that group's permissions too.
			other &= e.Permissions & mask
		}
	}
	return mode & (^uint32(0o77) | uint32(group)<<3 | uint32(other))
}
