package transfer

import (
	"encoding/binary"
	"slices"
	"strings"
	"syscall"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/disk/acl"
	"github.com/coppicefs/coppice/vfs"
)

// Disks store POSIX ACLs. An import drops any other ACL, and one that is damaged, is too long or names an unknown user.
// That could widen access, so it also narrows the mode until nobody gains.

// textACLPrefix starts the names of the attributes that carry those of a tar archive's ACLs that are left as text.
const textACLPrefix = "system.tar_acl."

// These are the kinds of ACL. A default ACL only decides the ACLs of files that are made later.
const (
	accessACL  = "access"
	defaultACL = "default"
	nfs4ACL    = "nfs4"
)

// posixACLs has the attribute that holds each kind of POSIX ACL.
var posixACLs = map[string]string{accessACL: vfs.AccessACL, defaultACL: vfs.DefaultACL}

// aclForms maps each extended attribute that holds an ACL to its kind and its parser.
var aclForms = map[string]struct {
	kind  string
	parse func([]byte) aclLimits
}{
	vfs.AccessACL:             {accessACL, parsePOSIX},
	vfs.DefaultACL:            {kind: defaultACL},
	"system.nfs4_acl":         {nfs4ACL, parseNFS4},
	"system.richacl":          {nfs4ACL, func([]byte) aclLimits { return ownerOnly }},
	textACLPrefix + "access":  {accessACL, parsePOSIXText},
	textACLPrefix + "default": {kind: defaultACL},
	textACLPrefix + "ace":     {nfs4ACL, parseNFS4Text},
}

// storableACL returns the ACL in one of an entry's attributes, if it is one that a disk can give the entry.
func storableACL(e *coppicev1.Entry, xattr *coppicev1.Xattr) acl.ACL {
	name := string(xattr.GetName())
	applies := name == vfs.AccessACL && fileType(e) != syscall.S_IFLNK ||
		name == vfs.DefaultACL && fileType(e) == syscall.S_IFDIR
	if !applies {
		return nil
	}
	list, _ := acl.Parse(xattr.GetValue())
	if len(list) > acl.MaxEntries {
		return nil
	}
	return list
}

// aclLimits are the most permissions that a file's group and others may have without its ACL.
type aclLimits struct {
	group, other uint32
	// extended is set if the ACL says more than a mode can.
	extended bool
}

// ownerOnly stands for an ACL that cannot be read, and so might deny anybody anything.
var ownerOnly = aclLimits{extended: true}

// narrowForACLs narrows an entry's mode so that it is safe without the ACLs that a disk cannot store. It returns nil if
// the entry has none of those.
func narrowForACLs(e *coppicev1.Entry) *coppicev1.DroppedAcl {
	const permissionBits = 0o7777
	oldMode := e.GetMode()
	var kinds []string
	for _, xattr := range e.GetXattrs() {
		form, isACL := aclForms[string(xattr.GetName())]
		if !isACL || len(xattr.GetValue()) == 0 || storableACL(e, xattr) != nil {
			continue
		}
		if form.kind == defaultACL {
			kinds = append(kinds, form.kind)
		} else if limits := form.parse(xattr.GetValue()); limits.extended {
			kinds = append(kinds, form.kind)
			e.Mode &= ^uint32(0o77) | limits.group<<3 | limits.other
		}
	}
	if len(kinds) == 0 {
		return nil
	}
	slices.Sort(kinds)
	return &coppicev1.DroppedAcl{
		Kinds: slices.Compact(kinds), OldMode: oldMode & permissionBits, Mode: e.GetMode() & permissionBits,
	}
}

// keepStorableXattrs leaves an entry with the attributes and the mode that it would have on a disk. It returns what
// narrowForACLs does.
func keepStorableXattrs(e *coppicev1.Entry) *coppicev1.DroppedAcl {
	dropped := narrowForACLs(e)
	var kept []*coppicev1.Xattr
	for _, xattr := range e.GetXattrs() {
		if list := storableACL(e, xattr); list != nil && string(xattr.GetName()) == vfs.AccessACL {
			if dropped.GetMode() != dropped.GetOldMode() {
				list = list.WithMode(e.GetMode())
			}
			e.Mode, xattr.Value = list.ApplyTo(e.GetMode()), list.Encode()
			if !list.IsExtended() {
				continue
			}
		}
		if keepsXattr(e, xattr) {
			kept = append(kept, xattr)
		}
	}
	e.Xattrs = kept
	return dropped
}

func posixLimits(list acl.ACL) aclLimits {
	if list == nil {
		return ownerOnly
	}
	mode := list.SafeMode(list.ApplyTo(0))
	return aclLimits{group: mode >> 3 & 0o7, other: mode & 0o7, extended: list.IsExtended()}
}

func parsePOSIX(value []byte) aclLimits {
	list, _ := acl.Parse(value)
	return posixLimits(list)
}

func parsePOSIXText(value []byte) aclLimits {
	anybody := func(acl.Tag, string) uint32 { return 0 } // The limits do not depend on whom the ACL names.
	return posixLimits(parseACLText(value, anybody))
}

type nfs4Entry struct {
	who         string
	deny        bool
	permissions uint32
}

// nfs4Limits disregards the order of the entries, and so takes every denial to apply.
func nfs4Limits(entries []nfs4Entry) (limits aclLimits) {
	var denied uint32
	for _, e := range entries {
		who := strings.ToLower(e.who)
		switch {
		case who == "owner@":
		case e.deny:
			denied |= e.permissions
		case who == "group@":
			limits.group |= e.permissions
		case who == "everyone@":
			limits.group |= e.permissions
			limits.other |= e.permissions
		}
		limits.extended = limits.extended || who != "owner@" && who != "group@" && who != "everyone@"
	}
	limits.group &^= denied
	limits.other &^= denied
	return limits
}

// parseNFS4 reads the XDR of RFC 7530: a count, and then each entry's type, flags, mask and principal.
func parseNFS4(value []byte) aclLimits {
	const (
		allow, deny                  = 0, 1
		inheritOnly                  = 0x08
		readData, writeData, execute = 0x01, 0x02, 0x20
	)
	if len(value) < 4 {
		return ownerOnly
	}
	var entries []nfs4Entry
	rest := value[4:]
	for range binary.BigEndian.Uint32(value) {
		var head struct{ Type, Flags, Mask, WhoLength uint32 }
		n, err := binary.Decode(rest, binary.BigEndian, &head)
		padded := (int(head.WhoLength) + 3) &^ 3
		if err != nil || padded > len(rest)-n {
			return ownerOnly
		}
		e := nfs4Entry{who: string(rest[n:][:head.WhoLength]), deny: head.Type == deny}
		rest = rest[n+padded:]
		for i, bit := range []uint32{execute, writeData, readData} {
			if head.Mask&bit != 0 && head.Flags&inheritOnly == 0 {
				e.permissions |= 1 << i
			}
		}
		if head.Type == allow || head.Type == deny {
			entries = append(entries, e)
		}
	}
	return nfs4Limits(entries)
}

// parseNFS4Text reads entries such as owner@:rwp::allow and user:lisa:r:fd:deny:1234.
func parseNFS4Text(value []byte) aclLimits {
	var entries []nfs4Entry
	for _, fields := range textEntries(value) {
		who, rest := fields[0], fields[1:]
		if !strings.HasSuffix(who, "@") && len(rest) > 0 {
			rest = rest[1:]
		}
		if len(rest) < 3 || strings.Trim(rest[0], "-rwxpdDaARWcCos") != "" {
			return ownerOnly
		}
		letters, flags, kind := rest[0], rest[1], rest[2]
		if strings.Contains(flags, "i") { // It is only there to be inherited.
			letters = ""
		}
		if kind != "audit" && kind != "alarm" {
			entries = append(entries, nfs4Entry{who, kind != "allow", textPermissions(letters)})
		}
	}
	return nfs4Limits(entries)
}
