package transfer

import (
	"encoding/binary"
	"slices"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Disks do not store ACLs, and dropping one can widen access in two ways. The group bits of a file with an ACL
// are the ACL's mask, which may allow more than the group had. And a user or a group that the ACL names may have
// had less than everybody else. So an import narrows the mode until nobody gains.

// textACLPrefix starts the names of the attributes that carry a tar archive's ACLs, which are text.
const textACLPrefix = "system.tar_acl."

// These are the kinds of ACL. A default ACL only decides the ACLs of files that are made later.
const (
	accessACL  = "access"
	defaultACL = "default"
	nfs4ACL    = "nfs4"
)

// aclForms maps each extended attribute that holds an ACL to its kind and its parser.
var aclForms = map[string]struct {
	kind  string
	parse func([]byte) aclLimits
}{
	"system.posix_acl_access":  {accessACL, parsePOSIX},
	"system.posix_acl_default": {kind: defaultACL},
	"system.nfs4_acl":          {nfs4ACL, parseNFS4},
	"system.richacl":           {nfs4ACL, func([]byte) aclLimits { return ownerOnly }},
	textACLPrefix + "access":   {accessACL, parsePOSIXText},
	textACLPrefix + "default":  {kind: defaultACL},
	textACLPrefix + "ace":      {nfs4ACL, parseNFS4Text},
}

// aclLimits are the most permissions that a file's group and others may have without its ACL.
type aclLimits struct {
	group, other uint32
	// extended is set if the ACL says more than a mode can.
	extended bool
}

const allPermissions = 0o7

// ownerOnly stands for an ACL that cannot be read, and so might deny anybody anything.
var ownerOnly = aclLimits{extended: true}

// narrowForACLs narrows an entry's mode so that it is safe without the entry's ACLs. It returns nil if it had none.
func narrowForACLs(e *coppicev1.Entry) *coppicev1.DroppedAcl {
	const permissionBits = 0o7777
	oldMode := e.GetMode()
	var kinds []string
	for _, xattr := range e.GetXattrs() {
		form, isACL := aclForms[string(xattr.GetName())]
		if !isACL || len(xattr.GetValue()) == 0 {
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

// These are the tags of a POSIX ACL's entries, as Linux stores them.
const (
	tagOwner       = 0x01
	tagUser        = 0x02
	tagOwningGroup = 0x04
	tagGroup       = 0x08
	tagMask        = 0x10
	tagOther       = 0x20
)

type posixEntry struct {
	tag         uint16
	permissions uint32
}

func posixLimits(entries []posixEntry) aclLimits {
	mask := uint32(allPermissions)
	for _, e := range entries {
		if e.tag == tagMask {
			mask = e.permissions
		}
	}
	limits := aclLimits{group: mask, other: allPermissions}
	for _, e := range entries {
		switch e.tag {
		case tagOwner, tagMask:
		case tagOwningGroup:
			limits.group &= e.permissions
		case tagOther:
			limits.other &= e.permissions
		case tagUser: // The user may or may not be in the file's group.
			limits.group &= e.permissions
			limits.other &= e.permissions & mask
		case tagGroup: // Its members who are also in the file's group had that group's permissions too.
			limits.other &= e.permissions & mask
		default:
			return ownerOnly
		}
		limits.extended = limits.extended || e.tag == tagUser || e.tag == tagGroup || e.tag == tagMask
	}
	return limits
}

// parsePOSIX reads a version, and then each entry's tag, permissions and id.
func parsePOSIX(value []byte) aclLimits {
	const version, headerSize, entrySize = 2, 4, 8
	if len(value)%entrySize != headerSize || binary.LittleEndian.Uint32(value) != version {
		return ownerOnly
	}
	var entries []posixEntry
	for entry := range slices.Chunk(value[headerSize:], entrySize) {
		permissions := uint32(binary.LittleEndian.Uint16(entry[2:])) & allPermissions
		entries = append(entries, posixEntry{binary.LittleEndian.Uint16(entry), permissions})
	}
	return posixLimits(entries)
}

// textEntries returns the fields of each entry of an ACL in text. GNU tar puts an entry on each line, and star
// and bsdtar put commas between them.
func textEntries(value []byte) (entries [][]string) {
	for line := range strings.Lines(string(value)) {
		line, _, _ = strings.Cut(line, "#")
		for entry := range strings.SplitSeq(line, ",") {
			entry = strings.TrimSpace(entry)
			if entry != "" {
				entries = append(entries, strings.Split(entry, ":"))
			}
		}
	}
	return entries
}

func textPermissions(letters string) (permissions uint32) {
	for i, letter := range "xwr" {
		if strings.ContainsRune(letters, letter) {
			permissions |= 1 << i
		}
	}
	return permissions
}

// parsePOSIXText reads entries such as user::rw-, mask::r-- and user:lisa:r--:1234.
func parsePOSIXText(value []byte) aclLimits {
	unnamed := map[string]uint16{"user": tagOwner, "group": tagOwningGroup, "mask": tagMask, "other": tagOther}
	named := map[string]uint16{"user": tagUser, "group": tagGroup}
	var entries []posixEntry
	for _, fields := range textEntries(value) {
		if len(fields) < 3 {
			return ownerOnly
		}
		tag := unnamed[fields[0]]
		if fields[1] != "" {
			tag = named[fields[0]]
		}
		entries = append(entries, posixEntry{tag, textPermissions(fields[2])})
	}
	return posixLimits(entries)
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
