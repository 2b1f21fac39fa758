package main

import (
	"cmp"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
)

// account is the user that a request is made for.
type account struct {
	name, home string
	syscall.Credential
}

// findAccount returns the first that exists of several USER[:GROUP], with commas between them. The default is root.
func findAccount(choices string) (a account, err error) {
	for choice := range strings.SplitSeq(cmp.Or(choices, "root"), ",") {
		if a, err = lookUpAccount(choice); err == nil {
			break
		}
	}
	return a, err
}

func lookUpAccount(text string) (account, error) {
	name, group, _ := strings.Cut(text, ":")
	u, err := lookUpUser(name)
	if err != nil {
		return account{}, refuse(syscall.EINVAL, "the guest has no user %q", name)
	}
	a := account{name: u.Username, home: u.HomeDir}
	a.Uid, _ = parseID(u.Uid)
	a.Gid, _ = parseID(u.Gid)
	if group != "" {
		a.Gid, err = lookUpGroup(group)
		return a, err
	}
	groups, _ := u.GroupIds() // An image need not have /etc/group.
	for _, text := range groups {
		if id, ok := parseID(text); ok {
			a.Groups = append(a.Groups, id)
		}
	}
	return a, nil
}

// lookUpUser takes a name or a number. As in a container, neither root nor a number needs a line in /etc/passwd.
func lookUpUser(name string) (*user.User, error) {
	unlisted := &user.User{Uid: name, Gid: "0", Username: name, HomeDir: "/"}
	u, err := user.Lookup(name)
	_, isNumber := parseID(name)
	switch {
	case err == nil:
		return u, nil
	case name == "root":
		unlisted.Uid, unlisted.HomeDir = "0", "/root"
	case !isNumber:
		return nil, err
	default:
		if u, err := user.LookupId(name); err == nil {
			return u, nil
		}
	}
	return unlisted, nil
}

func lookUpGroup(name string) (uint32, error) {
	if g, err := user.LookupGroup(name); err == nil {
		name = g.Gid
	}
	id, ok := parseID(name)
	if !ok {
		return 0, refuse(syscall.EINVAL, "the guest has no group %q", name)
	}
	return id, nil
}

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err == nil
}

// resolve returns an absolute path. A relative one starts at base, and "~" is the account's home.
func (a account) resolve(base, path string) string {
	if path == "~" || strings.HasPrefix(path, "~/") {
		return filepath.Join(a.home, path[1:])
	}
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(base, path)
}

func (a account) environment() []string {
	return []string{"HOME=" + a.home, "USER=" + a.name, "LOGNAME=" + a.name}
}
