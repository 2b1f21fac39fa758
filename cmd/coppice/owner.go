package main

import (
	"errors"
	"fmt"
	"os/user"
	"strconv"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// ownerFlag is a user and a group, as chown takes them. Names are looked up on this machine.
type ownerFlag struct{ owner *coppicev1.Owner }

func (*ownerFlag) Type() string { return "UID:GID" }

func (f *ownerFlag) String() string {
	if f.owner == nil {
		return ""
	}
	return ownerText(f.owner)
}

func ownerText(o *coppicev1.Owner) string { return fmt.Sprintf("%d:%d", o.GetUid(), o.GetGid()) }

func (f *ownerFlag) Set(text string) error {
	name, group, _ := strings.Cut(text, ":")
	name, group = strings.TrimSpace(name), strings.TrimSpace(group)
	u, err := user.Lookup(name)
	if err != nil {
		u, _ = user.LookupId(name)
	}
	if u != nil {
		name = u.Uid
	}
	if g, err := user.LookupGroup(group); err == nil {
		group = g.Gid
	} else if group == "" && u != nil {
		group = u.Gid
	}
	uid, errUID := strconv.ParseUint(name, 10, 32)
	gid, errGID := strconv.ParseUint(group, 10, 32)
	if errUID != nil || errGID != nil {
		return errors.New("give a user and a group, as numbers such as 1000:1000, or as names that this machine has")
	}
	f.owner = &coppicev1.Owner{Uid: uint32(uid), Gid: uint32(gid)}
	return nil
}
