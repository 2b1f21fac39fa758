package vmm

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAVMMJoinsOnlyTheGroupsThatItsDevicesNeed(t *testing.T) {
	device := func(mode os.FileMode) string {
		path := filepath.Join(t.TempDir(), "device")
		require.NoError(t, os.WriteFile(path, nil, 0o600))
		require.NoError(t, os.Chmod(path, mode))
		return path
	}
	got, err := credential(firstUser, device(0o666), device(0o660))
	require.NoError(t, err)
	require.Equal(t, &syscall.Credential{Uid: firstUser, Gid: firstUser, Groups: []uint32{uint32(os.Getegid())}}, got)
	_, err = credential(firstUser, device(0o600))
	require.ErrorContains(t, err, "only root may use")
}

func TestTheJailerIsUsedWhereverItIsInstalled(t *testing.T) {
	for name, c := range map[string]struct{ installed, inherited, want string }{
		"there is none":            {"opt/firecracker", "", ""},
		"on PATH":                  {"opt/firecracker path/jailer", "", "path/jailer"},
		"beside the link":          {"opt/firecracker path/jailer links/jailer", "", "links/jailer"},
		"beside the program":       {"opt/firecracker path/jailer links/jailer opt/jailer", "", "opt/jailer"},
		"as a release is unpacked": {"opt/firecracker-v1 opt/jailer opt/jailer-v1", "", "opt/jailer-v1"},
		"another is named":         {"opt/firecracker opt/jailer", "other", "other"},
		"it is turned off":         {"opt/firecracker opt/jailer", NoJailer, ""},
	} {
		t.Run(name, func(t *testing.T) {
			root, err := filepath.EvalSymlinks(t.TempDir())
			require.NoError(t, err)
			t.Setenv("PATH", root+"/path")
			for _, dir := range []string{"opt", "path", "links"} {
				require.NoError(t, os.Mkdir(root+"/"+dir, 0o755))
			}
			installed := strings.Fields(c.installed)
			for _, program := range installed {
				require.NoError(t, os.WriteFile(root+"/"+program, nil, 0o755))
			}
			require.NoError(t, os.Symlink(root+"/"+installed[0], root+"/links/firecracker"))

			program, jailer, err := Firecracker{Program: root + "/links/firecracker", Jailer: c.inherited}.locate()
			require.NoError(t, err)
			require.Equal(t, root+"/"+installed[0], program)
			require.Equal(t, c.want, strings.TrimPrefix(jailer, root+"/"))
		})
	}
}
