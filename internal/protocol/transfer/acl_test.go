package transfer

import (
	"archive/tar"
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// importedModes returns the mode of each entry that lost an ACL, with the kinds that it lost.
func importedModes(t *testing.T, source Source) map[string]string {
	files, report, err := importInto(t, newEngine(t), source)
	require.NoError(t, err)
	require.Len(t, report.DroppedACLs, int(report.DroppedACLCount))
	modes := map[string]string{}
	for _, dropped := range report.DroppedACLs {
		attr, err := files.Resolve(string(dropped.GetPath()))
		require.NoError(t, err)
		require.Equal(t, dropped.GetMode(), attr.Mode&0o7777)
		xattrs, err := files.Xattrs(attr.Ino)
		require.NoError(t, err)
		require.Empty(t, xattrs)
		modes[string(dropped.GetPath())] = fmt.Sprintf("%04o %s", dropped.GetMode(), dropped.GetKinds())
	}
	return modes
}

// aclCases are files with ACLs, and the modes with which nobody gains access if those are lost.
var aclCases = []struct {
	name       string
	mode, safe os.FileMode
	acl        string
}{
	{"shared-with-one", 0o600, 0o600, "u:1234:rw"},
	{"writable-by-one", 0o644, 0o644, "u:1234:rw"},
	{"user-denied", 0o644, 0o600, "u:1234:-"},
	{"user-may-only-read", 0o666, 0o644, "u:1234:r"},
	{"group-denied", 0o644, 0o640, "g:1234:-"},
	{"masked", 0o666, 0o644, "u:1234:rw,m::r"},
	{"only-a-mask", 0o600, 0o600, "m::rwx"},
	{"by-name", 0o600, 0o600, "u:root:r,g:root:r"},
	{"inherits", os.ModeDir | 0o755, 0o755, "d:u:1234:rwx"},
	{"inherits/plain", 0o640, 0o640, "g::r"},
	{"both", os.ModeDir | 0o700, 0o700, "g:1234:rwx,d:g:1234:rwx"},
}

func folderWithACLs(t *testing.T) string {
	dir := t.TempDir()
	for _, file := range aclCases {
		path := filepath.Join(dir, file.name)
		if file.mode.IsDir() {
			require.NoError(t, os.Mkdir(path, 0o700))
		} else {
			require.NoError(t, os.WriteFile(path, []byte("secret"), 0o600))
		}
		require.NoError(t, os.Chmod(path, file.mode))
	}
	for _, file := range aclCases {
		output, err := program(t, "setfacl", "-m", file.acl, filepath.Join(dir, file.name)).CombinedOutput()
		if err != nil {
			t.Skipf("this file system has no ACLs: %s", output)
		}
	}
	return dir
}

// listACLs returns what getfacl says of the files in a folder.
func listACLs(t *testing.T, dir string) string {
	list := program(t, "getfacl", "--numeric")
	list.Dir = dir
	for _, file := range aclCases {
		list.Args = append(list.Args, file.name)
	}
	output, err := list.Output()
	require.NoError(t, err)
	return string(output)
}

func TestACLsSurviveAnImportFromEveryForm(t *testing.T) {
	dir := folderWithACLs(t)
	check := func(t *testing.T, source Source) {
		files, report, err := importInto(t, newEngine(t), source)
		require.NoError(t, err)
		require.Zero(t, report.DroppedACLCount)
		exported := t.TempDir()
		require.NoError(t, ToFolder(exported, false, FromDisk(files), func(err error) { t.Error(err) }))
		require.Equal(t, listACLs(t, dir), listACLs(t, exported))
	}
	check(t, FromFolder(dir))
	for name, command := range map[string][]string{
		"GNU tar as text":       {"tar", "--acls"},
		"GNU tar as attributes": {"tar", "--xattrs", "--xattrs-include=*"},
		"GNU tar as both":       {"tar", "--acls", "--xattrs", "--xattrs-include=*"},
		"bsdtar":                {"bsdtar", "--acls"},
	} {
		t.Run(name, func(t *testing.T) {
			content, err := program(t, command[0], append(command[1:], "-cf", "-", "-C", dir, ".")...).Output()
			require.NoError(t, err)
			check(t, FromTar(bytes.NewReader(content)))
		})
	}
}

func TestAnExportedArchiveHasItsACLsAndIsSafeWithoutThem(t *testing.T) {
	dir := folderWithACLs(t)
	files, err := toDisk(t, FromFolder(dir))
	require.NoError(t, err)
	var content bytes.Buffer
	require.NoError(t, ToTar(&content, FromDisk(files), func(err error) { t.Error(err) }))
	unpack := func(t *testing.T, name, option string) string {
		into := t.TempDir()
		tar := program(t, name, option, "-xpf", "-", "-C", into)
		tar.Stdin = bytes.NewReader(content.Bytes())
		output, err := tar.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return into
	}
	for _, name := range []string{"tar", "bsdtar"} {
		t.Run(name, func(t *testing.T) { require.Equal(t, listACLs(t, dir), listACLs(t, unpack(t, name, "--acls"))) })
	}
	without := unpack(t, "tar", "--no-acls")
	for _, file := range aclCases {
		info, err := os.Stat(filepath.Join(without, file.name))
		require.NoError(t, err)
		require.Equal(t, file.safe, info.Mode().Perm(), file.name)
	}
}

// nfs4 encodes entries of a type, a mask and a principal.
func nfs4(entries ...any) string {
	value := binary.BigEndian.AppendUint32(nil, uint32(len(entries)/3))
	for ; len(entries) > 0; entries = entries[3:] {
		who := entries[2].(string)
		for _, number := range []int{entries[0].(int), 0, entries[1].(int), len(who)} {
			value = binary.BigEndian.AppendUint32(value, uint32(number))
		}
		value = append(append(value, who...), make([]byte, -len(who)&3)...)
	}
	return string(value)
}

func TestAnACLThatCannotBeKeptNarrowsTheMode(t *testing.T) {
	const allow, deny, read, write = 0, 1, 1, 2
	const usual = "owner@:rwp::allow,group@:r::allow,everyone@:r::allow"
	denying := nfs4(deny, read, "lisa@example", allow, read, "EVERYONE@")
	for _, test := range []struct{ record, value, want string }{
		{"SCHILY.acl.access", "user::rw-,user:no-such-user:rw-,group::---,mask::rw-,other::r--", "0604 [access]"},
		{
			"SCHILY.acl.access", "user::rw-\nuser:no-such:rwx\t#effective:rw-\ngroup::r--\nmask::rw-\nother::r--\n",
			"0644 [access]",
		},
		{"SCHILY.acl.access", "user::rw-,group::rw-,other::r--", ""},
		{"SCHILY.acl.access", "nonsense", "0600 [access]"},
		{"SCHILY.acl.ace", usual, ""},
		{"SCHILY.acl.ace", "user:lisa:rw::allow:502," + usual, "0644 [nfs4]"},
		{"SCHILY.acl.ace", "user:lisa:r-------:-------:deny:502," + usual, "0600 [nfs4]"},
		{"SCHILY.xattr.system.posix_acl_access", "damaged", "0600 [access]"},
		{"SCHILY.xattr.system.nfs4_acl", nfs4(allow, read|write, "GROUP@", allow, read, "EVERYONE@"), ""},
		{"SCHILY.xattr.system.nfs4_acl", nfs4(allow, write, "1234", allow, read, "GROUP@"), "0640 [nfs4]"},
		{"SCHILY.xattr.system.nfs4_acl", denying[:30], "0600 [nfs4]"},
		{"LIBARCHIVE.xattr.system.nfs4_acl", base64.RawStdEncoding.EncodeToString([]byte(denying)), "0600 [nfs4]"},
	} {
		records := map[string]string{test.record: test.value}
		content := archive(t, tar.Header{Name: "f", Mode: 0o664, PAXRecords: records})
		modes := importedModes(t, FromTar(bytes.NewReader(content)))
		require.Equal(t, test.want, modes["f"], "%s=%q", test.record, test.value)
	}
}
