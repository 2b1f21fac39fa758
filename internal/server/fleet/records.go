package fleet

import (
	"context"
	"errors"
	"io"
	"path"
	"syscall"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// The records are files on a disk of a tenant of their own, so they are replicated, flushed and restored with the
// tenants that they describe, and in the same order.
const (
	recordsTenant, recordsDisk = "coppice-fleet", "records"

	membershipFile = "membership.json" // the view that this cluster acts on
	directoryFile  = "directory.json"  // the directory's view, which may be yet to be flushed
	placementsDir  = "tenants"
	copiesDir      = "images"
	scratchFile    = "scratch.tmp"

	recordsFormat = 1
)

func placementFile(tenant string) string { return placementsDir + "/" + tenant }
func copyFile(ref string) string         { return copiesDir + "/" + ref }

// records is the disk of records of one of the server's own tenants.
type records struct {
	tenant string
	ctx    context.Context
	engine *engine.Engine

	lock  lock
	files *engine.Files // nil until the disk is first used
}

func newRecords(ctx context.Context, e *engine.Engine, tenant string) *records {
	return &records{tenant: tenant, ctx: ctx, engine: e, lock: newLock()}
}

// use runs work on the records' disk, with the lock held. If there is no disk, it makes one or fails with ErrNotFound.
func (r *records) use(create bool, work func(*engine.Files) error) error {
	if err := r.lock.acquire(r.ctx); err != nil {
		return err
	}
	defer r.lock.release()
	if r.files == nil {
		if err := r.open(create); err != nil {
			return err
		}
	}
	return work(r.files)
}

func (r *records) open(create bool) error {
	if !r.engine.WhereIsTenant(r.tenant).Here {
		if !create {
			return engine.ErrNotFound
		}
		_, err := r.engine.CreateTenant(r.ctx, r.tenant, engine.TenantOptions{})
		if ignore(engine.ErrExists, err) != nil {
			return err
		}
	}
	a, err := r.engine.In(r.tenant)
	if err != nil {
		return err
	}
	if create {
		if _, err := a.Create(r.ctx, recordsDisk, engine.CreateOptions{}); ignore(engine.ErrExists, err) != nil {
			return err
		}
	}
	r.files, err = a.OpenFiles(r.ctx, engine.Ref{Disk: recordsDisk}, engine.OpenOptions{Holder: "the fleet"})
	return err
}

// close ends the session on the disk, until the next use.
func (r *records) close() {
	if r.lock.acquire(r.ctx) != nil {
		return
	}
	defer r.lock.release()
	if r.files != nil {
		_ = r.files.Close() // Whoever needs a write to be durable syncs it.
		r.files = nil
	}
}

func (r *records) readFile(name string) (text []byte, err error) {
	err = r.use(false, func(files *engine.Files) error {
		attr, err := files.Resolve(name)
		if err != nil {
			return err
		}
		file, err := files.Open(attr.Ino, false)
		if err != nil {
			return err
		}
		defer file.Close()
		text, err = io.ReadAll(io.NewSectionReader(file, 0, maxMessageBytes))
		return err
	})
	return text, err
}

// read fills in a record, and reports whether there is one.
func (r *records) read(name string, record proto.Message) (found bool, err error) {
	text, err := r.readFile(name)
	if err != nil {
		return false, ignore(engine.ErrNotFound, err)
	}
	if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(text, record); err != nil {
		return false, errs.New(engine.ErrDamaged, "the fleet's record %s is damaged: %w", name, err)
	}
	return true, nil
}

func (r *records) readMembership(name string, m *message.Membership) (found bool, err error) {
	if found, err := r.read(name, m); !found {
		return false, err
	}
	return true, errs.Version("the fleet's record "+name, uint64(m.GetFormat()), recordsFormat)
}

// write replaces a record in one step. That is durable after a sync or a flush.
func (r *records) write(name string, record proto.Message) error {
	text, err := protojson.Marshal(record)
	if err != nil {
		return err
	}
	return r.writeFile(name, text)
}

func (r *records) writeFile(name string, text []byte) error {
	return r.use(true, func(files *engine.Files) error {
		if err := files.Unlink(engine.Root, scratchFile); ignore(engine.ErrNotFound, err) != nil {
			return err
		}
		file, _, err := files.Create(engine.Root, scratchFile, engine.Spec{Mode: 0o600})
		if err != nil {
			return err
		}
		defer file.Close()
		if err := file.Write(text, 0, engine.WriteOptions{}); err != nil {
			return err
		}
		dir, err := files.Resolve(path.Dir(name))
		if errors.Is(err, engine.ErrNotFound) {
			dir, err = files.Make(engine.Root, path.Dir(name), engine.Spec{Mode: syscall.S_IFDIR | 0o700})
		}
		if err != nil {
			return err
		}
		return files.Rename(engine.Root, scratchFile, dir.Ino, path.Base(name), engine.RenameReplace)
	})
}

// list returns the names of the records in a directory.
func (r *records) list(dir string) (names []string, err error) {
	err = r.use(false, func(files *engine.Files) error {
		attr, err := files.Resolve(dir)
		if err != nil {
			return err
		}
		for after := engine.Cookie(0); ; {
			entries, err := files.ReadDir(attr.Ino, after, 1000)
			if len(entries) == 0 {
				return err
			}
			for _, entry := range entries {
				names, after = append(names, entry.Name), entry.Cookie
			}
		}
	})
	return names, ignore(engine.ErrNotFound, err)
}

func (r *records) remove(name string) error {
	err := r.use(false, func(files *engine.Files) error {
		dir, err := files.Resolve(path.Dir(name))
		if err != nil {
			return err
		}
		return files.Unlink(dir.Ino, path.Base(name))
	})
	return ignore(engine.ErrNotFound, err)
}

// removeDir removes a directory with its records, if there is one.
func (r *records) removeDir(dir string) error {
	names, err := r.list(dir)
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := r.remove(path.Join(dir, name)); err != nil {
			return err
		}
	}
	err = r.use(false, func(files *engine.Files) error { return files.Rmdir(engine.Root, dir) })
	return ignore(engine.ErrNotFound, err)
}

// sync makes the records so far outlast a crash.
func (r *records) sync() error { return r.use(false, (*engine.Files).Sync) }

// flush makes everything that the cluster has done so far outlast the loss of its data directories too.
func (r *records) flush(ctx context.Context) error {
	if err := r.sync(); err != nil || !r.engine.HasBucket() {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, engine.WithdrawalTimeout)
	defer cancel()
	err := r.engine.Flush(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		return errs.New(engine.ErrBucket, "the bucket did not take a flush in time")
	}
	return err
}

// erase removes every record, with the tenant.
func (r *records) erase() error {
	return r.use(false, func(files *engine.Files) error {
		r.files = nil
		_ = files.Close() // Nothing that it wrote is wanted.
		return r.engine.RemoveTenant(r.ctx, r.tenant, engine.RemoveOptions{Force: true})
	})
}

func ignore(harmless, err error) error {
	if errors.Is(err, harmless) {
		return nil
	}
	return err
}
