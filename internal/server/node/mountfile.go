package node

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

const (
	mountFile        = "mounts.json"
	mountFileVersion = 1
)

type storedMounts struct {
	Version int           `json:"version"`
	Data    string        `json:"data,omitempty"` // the data directory that wrote the file
	Mounts  []storedMount `json:"mounts"`
}

type storedMount struct {
	Tenant     string `json:"tenant"`
	Ref        string `json:"ref"`
	Dir        string `json:"dir"`
	ReadOnly   bool   `json:"read_only,omitempty"`
	Exclusive  bool   `json:"exclusive,omitempty"`
	Privileged bool   `json:"privileged,omitempty"`
	NoExec     bool   `json:"no_exec,omitempty"`
	Lease      uint64 `json:"lease,omitempty,string"`
}

// loadMounts reads the mounts that the last run recorded. If the data directory is a copy whose original still exists,
// it also returns that one's path, since the mount points belong to the original.
func loadMounts(dataDir string) (mounts []*mount, original string, err error) {
	path := filepath.Join(dataDir, mountFile)
	b, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, "", nil
	}
	if err != nil {
		return nil, "", err
	}
	var stored storedMounts
	if err := json.Unmarshal(b, &stored); err != nil {
		return nil, "", fmt.Errorf("%s is damaged (%w); it only lists mounts, so remove it and mount them again",
			path, err)
	}
	if stored.Version > mountFileVersion {
		return nil, "", fmt.Errorf("%s has format version %d, and this release reads up to %d; upgrade Coppice",
			path, stored.Version, mountFileVersion)
	}
	if len(stored.Mounts) > 0 && isAnotherDataDir(stored.Data, dataDir) {
		original = stored.Data
	}
	for _, m := range stored.Mounts {
		mounts = append(mounts, &mount{lease: m.Lease, spec: &coppicev1.Mount{
			Tenant:     m.Tenant,
			Ref:        m.Ref,
			Dir:        m.Dir,
			ReadOnly:   m.ReadOnly,
			Exclusive:  m.Exclusive,
			Privileged: m.Privileged,
			NoExec:     m.NoExec,
		}})
	}
	return mounts, original, nil
}

// isAnotherDataDir reports whether path holds a list of mounts that is not the same file as dataDir's.
func isAnotherDataDir(path, dataDir string) bool {
	theirs, err := os.Stat(filepath.Join(path, mountFile))
	if path == "" || err != nil {
		return false
	}
	ours, err := os.Stat(filepath.Join(dataDir, mountFile))
	return err == nil && !os.SameFile(ours, theirs)
}

func saveMounts(dataDir string, mounts []*mount) error {
	dataDir, err := filepath.Abs(dataDir)
	if err != nil {
		return err
	}
	stored := storedMounts{Version: mountFileVersion, Data: dataDir, Mounts: []storedMount{}}
	for _, m := range mounts {
		stored.Mounts = append(stored.Mounts, storedMount{
			Tenant:     m.spec.GetTenant(),
			Ref:        m.spec.GetRef(),
			Dir:        m.spec.GetDir(),
			ReadOnly:   m.spec.GetReadOnly(),
			Exclusive:  m.spec.GetExclusive(),
			Privileged: m.spec.GetPrivileged(),
			NoExec:     m.spec.GetNoExec(),
			Lease:      m.lease,
		})
	}
	b, err := json.MarshalIndent(stored, "", "  ")
	if err != nil {
		return err
	}
	return renameio.WriteFile(filepath.Join(dataDir, mountFile), append(b, '\n'), 0o600, renameio.WithTempDir(dataDir))
}
