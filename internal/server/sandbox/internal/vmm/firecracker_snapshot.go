package vmm

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/memoryfile"
)

// This file saves and restores a VM on Firecracker, which reads and writes snapshots only as files in its folder.

// mappedFile is where a MemoryFile is mounted in Firecracker's folder, until Firecracker has mapped it.
const mappedFile = "mapped"

// mountMemory must be called before the jailer starts, since a jail gets only the mounts that exist by then.
func mountMemory(file *memoryfile.File, dir string) error {
	target, err := os.OpenFile(filepath.Join(dir, mappedFile), os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer target.Close()
	if err := file.MountAt(target); err != nil {
		return fmt.Errorf("give Firecracker its memory, which needs Linux 5.15: %w", err)
	}
	return nil
}

// unmountLeftover undoes mountMemory, given a Spec's Folder. It asks nothing of the file.
func unmountLeftover(folder string) {
	programs, _ := os.ReadDir(folder) // The VM may never have started.
	for _, program := range programs {
		path := filepath.Join(folder, program.Name(), jailID, "root", mappedFile)
		_ = unix.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) // Usually nothing is mounted.
	}
}

func (vm *firecrackerVM) restore(ctx context.Context, spec Spec) error {
	fills := map[string]Fill{"state": func(f *os.File) error {
		_, err := f.Write(spec.State)
		return err
	}}
	backend := object{"backend_type": "File", "backend_path": mappedFile}
	if spec.MemoryFile == nil {
		if err := vm.requireSpace(spec.MemoryBytes); err != nil {
			return err
		}
		backend["backend_path"] = "memory"
		fills["memory"] = func(f *os.File) error {
			if err := f.Truncate(spec.MemoryBytes); err != nil {
				return err
			}
			return spec.Memory(f)
		}
	}
	_, release, err := vm.shareFiles(fills)
	defer release()
	if err != nil {
		return err
	}
	// From 1.13, Firecracker also calls enable_diff_snapshots track_dirty_pages.
	err = vm.call(ctx, http.MethodPut, "/snapshot/load",
		object{"snapshot_path": "state", "mem_backend": backend, "enable_diff_snapshots": spec.MemoryFile != nil})
	if err == nil && spec.MemoryFile != nil {
		vm.mapping, err = findMapping(vm.process, spec)
	}
	return err
}

// requireSpace returns an error unless the VM's folder has room for so much memory, and for a state.
func (vm *firecrackerVM) requireSpace(memoryBytes int64) error {
	var disk unix.Statfs_t
	if err := unix.Statfs(vm.folder.Name(), &disk); err != nil {
		return &os.PathError{Op: "statfs", Path: vm.folder.Name(), Err: err}
	}
	if needed, free := uint64(memoryBytes+MaxState), disk.Bavail*uint64(disk.Bsize); free < needed {
		return fmt.Errorf("the VMM needs %s in the data directory for a copy of the memory, and %s is free",
			humanize.IBytes(needed), humanize.IBytes(free))
	}
	return nil
}

// planSnapshot returns the type of snapshot to ask for, and at most how much memory Firecracker will write for it.
//
// Firecracker cannot save its state without writing memory too. If the memory can be read from its mapping, a diff is
// the least that it can be asked for, and is thrown away. A diff alone would not do, since it lacks what an earlier one
// had.
func (vm *firecrackerVM) planSnapshot() (kind string, memoryBytes int64, err error) {
	if vm.mapping == nil {
		return "Full", vm.memoryBytes, nil
	}
	written, _, err := vm.mapping.scan()
	for _, isWritten := range written {
		if isWritten {
			memoryBytes += PageSize
		}
	}
	return "Diff", memoryBytes, err
}

func (vm *firecrackerVM) Capture(ctx context.Context, keep func(Capture) error) error {
	var version struct {
		Number string `json:"firecracker_version"`
	}
	if err := vm.request(ctx, http.MethodGet, "/version", nil, &version); err != nil {
		return err
	}
	files, release, err := vm.shareFiles(map[string]Fill{"state": nil, "memory": nil})
	defer release()
	if err != nil {
		return err
	}
	if err := vm.call(ctx, http.MethodPatch, "/vm", object{"state": "Paused"}); err != nil {
		return err
	}
	kind, memoryBytes, err := vm.planSnapshot()
	if err != nil {
		return err
	}
	if err := vm.requireSpace(memoryBytes); err != nil {
		return err
	}
	err = vm.call(ctx, http.MethodPut, "/snapshot/create",
		object{"snapshot_type": kind, "snapshot_path": "state", "mem_file_path": "memory"})
	if err != nil {
		return err
	}
	capture := Capture{Version: "Firecracker " + versionNumber.FindString(version.Number)}
	if capture.State, err = readState("", files["state"]); err != nil {
		return err
	}
	if vm.mapping != nil {
		capture.Memory, err = vm.mapping.capture()
	} else {
		capture.Memory, err = memoryInFile(files["memory"], vm.memoryBytes)
	}
	if err != nil {
		return err
	}
	return keep(capture)
}
