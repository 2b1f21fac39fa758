package transfer

import (
	"fmt"
	"os/user"
	"strconv"
	"strings"

	"github.com/coppicefs/coppice/internal/disk/acl"
)

// This file reads and writes the text in which tar archives hold POSIX ACLs.

var tagNames = map[acl.Tag]string{
	acl.Owner: "user", acl.User: "user", acl.OwningGroup: "group", acl.Group: "group",
	acl.Mask: "mask", acl.Other: "other",
}

// formatACL writes entries such as user::rw- and user:1234:r--.
func formatACL(list acl.ACL) string {
	var text strings.Builder
	for _, e := range list {
		id, letters := "", []byte("---")
		if e.ID != acl.NoID {
			id = fmt.Sprint(e.ID)
		}
		for i := range letters {
			if e.Permissions&(4>>i) != 0 {
				letters[i] = "rwx"[i]
			}
		}
		fmt.Fprintf(&text, "%s:%s:%s\n", tagNames[e.Tag], id, letters)
	}
	return text.String()
}

// parseACLText reads entries such as user::rw-, mask::r-- and user:lisa:r--:1234. It returns nil if they are not an
// ACL. For an entry that has a name and no number, it calls idOf.
func parseACLText(value []byte, idOf func(tag acl.Tag, name string) uint32) acl.ACL {
	unnamed := map[string]acl.Tag{"user": acl.Owner, "group": acl.OwningGroup, "mask": acl.Mask, "other": acl.Other}
	named := map[string]acl.Tag{"user": acl.User, "group": acl.Group}
	var entries []acl.Entry
	for _, fields := range textEntries(value) {
		if len(fields) < 3 {
			return nil
		}
		e := acl.Entry{Tag: unnamed[fields[0]], Permissions: uint16(textPermissions(fields[2]))}
		if name := fields[1]; name != "" {
			e.Tag, e.ID = named[fields[0]], parseID(name)
			if len(fields) > 3 {
				e.ID = parseID(fields[3])
			}
			if e.ID == acl.NoID {
				e.ID = idOf(e.Tag, name)
			}
		}
		entries = append(entries, e)
	}
	list, _ := acl.New(entries)
	return list
}

func parseID(text string) uint32 {
	id, err := strconv.ParseUint(text, 10, 32)
	if err != nil {
		return acl.NoID
	}
	return uint32(id)
}

// localID looks a user or a group up on this machine, as tar does. It returns acl.NoID if there is none.
func localID(tag acl.Tag, name string) uint32 {
	if tag == acl.User {
		if u, err := user.Lookup(name); err == nil {
			return parseID(u.Uid)
		}
	} else if g, err := user.LookupGroup(name); err == nil {
		return parseID(g.Gid)
	}
	return acl.NoID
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
