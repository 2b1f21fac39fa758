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

func TestAnImportWithoutItsACLsGivesNobodyMoreAccess(t *testing.T) {
	dir := t.TempDir()
	want := map[string]string{}
	for _, file := range []struct {
		name      string
		mode      os.FileMode
		acl, want string
	}{
		{"shared-with-one", 0o600, "u:1234:rw", "0600 [access]"},
		{"writable-by-one", 0o644, "u:1234:rw", "0644 [access]"},
		{"user-denied", 0o644, "u:1234:-", "0600 [access]"},
		{"user-may-only-read", 0o666, "u:1234:r", "0644 [access]"},
		{"group-denied", 0o644, "g:1234:-", "0640 [access]"},
		{"masked", 0o666, "u:1234:rw,m::r", "0644 [access]"},
		{"only-a-mask", 0o600, "m::rwx", "0600 [access]"},
		{"inherits", os.ModeDir | 0o755, "d:o::-", "0755 [default]"},
		{"both", os.ModeDir | 0o700, "g:1234:rwx,d:g:1234:rwx", "0700 [access default]"},
		{"plain", 0o640, "g::r", ""},
	} {
		path := filepath.Join(dir, file.name)
		if file.mode.IsDir() {
			require.NoError(t, os.Mkdir(path, 0o700))
		} else {
			require.NoError(t, os.WriteFile(path, []byte("secret"), 0o600))
		}
		require.NoError(t, os.Chmod(path, file.mode))
		if output, err := program(t, "setfacl", "-m", file.acl, path).CombinedOutput(); err != nil {
			t.Skipf("this file system has no ACLs: %s", output)
		}
		if file.want != "" {
			want[file.name] = file.want
		}
	}
	require.Equal(t, want, importedModes(t, FromFolder(dir)))

	for name, command := range map[string][]string{
		"GNU tar as text":       {"tar", "--acls"},
		"GNU tar as attributes": {"tar", "--xattrs", "--xattrs-include=*"},
		"GNU tar as both":       {"tar", "--acls", "--xattrs", "--xattrs-include=*"},
		"bsdtar":                {"bsdtar", "--acls"},
	} {
		t.Run(name, func(t *testing.T) {
			content, err := program(t, command[0], append(command[1:], "-cf", "-", "-C", dir, ".")...).Output()
			require.NoError(t, err)
			require.Equal(t, want, importedModes(t, FromTar(bytes.NewReader(content))))
		})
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

func TestACLsOfOtherSystemsNarrowTheModeToo(t *testing.T) {
	const allow, deny, read, write = 0, 1, 1, 2
	const usual = "owner@:rwp::allow,group@:r::allow,everyone@:r::allow"
	denying := nfs4(deny, read, "lisa@example", allow, read, "EVERYONE@")
	for _, test := range []struct{ record, value, want string }{
		{"SCHILY.acl.access", "user::rw-,user:lisa:rw-:502,group::---,mask::rw-,other::r--", "0604 [access]"},
		{
			"SCHILY.acl.access", "user::rw-\nuser:al:rwx\t#effective:rw-\ngroup::r--\nmask::rw-\nother::r--\n",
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
