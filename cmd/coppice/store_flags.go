package main

import (
	"cmp"
	"time"

	"github.com/spf13/pflag"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/bucketspec"
	"github.com/coppicefs/coppice/internal/server/node"
)

// storeFlags are the flags of serve that adjust the engine.
type storeFlags struct {
	bucket                             string
	keys                               keyFlags
	takeOver, readOnly, salvage, alone bool
	waitForBucket                      bool
	memory, cacheSize, journalSize     size
	grace, keepAutomatic, takeOverWait duration
}

func newStoreFlags() *storeFlags {
	return &storeFlags{
		memory: engine.DefaultMemory, cacheSize: engine.DefaultCacheSize, journalSize: engine.DefaultJournalSize,
		grace: duration{Duration: engine.DefaultGrace}, keepAutomatic: duration{Duration: engine.DefaultKeepAutomatic},
		takeOverWait: duration{Duration: engine.DefaultTakeOverWait},
	}
}

func (s *storeFlags) addTo(flags *pflag.FlagSet) {
	flags.StringVar(&s.bucket, "bucket", "", "the `URL` of the bucket to flush to")
	flags.BoolVar(&s.waitForBucket, "wait-for-bucket", false,
		"at the start, keep trying a bucket that is down, instead of exiting or starting read-only")
	flags.BoolVar(&s.takeOver, "take-over", false,
		"take the bucket's store over from its previous server; for an empty or copied data directory")
	flags.Var(&s.takeOverWait, "take-over-wait",
		"how long to wait for the previous server to answer before taking the store from it; 0s does not ask")
	flags.BoolVar(&s.readOnly, "read-only", false,
		"change nothing; on an empty data directory, serve the bucket's last flush")
	flags.BoolVar(&s.alone, "alone", false,
		"permanently turn this node of a cluster that has lost its majority into a single server")
	flags.StringVar(&s.keys.file, "key-file", "",
		"encrypt the bucket and the data directory with the secret in this `file`")
	flags.StringVar(&s.keys.oldFile, "old-key-file", "", "the `file` that --key-file replaces; needed for one start")
	flags.Var(&s.cacheSize, "cache-size", "the limit on local copies of data that is in the bucket")
	flags.Var(&s.journalSize, "journal-size",
		"the limit on data that is not yet in the bucket; past it, writes are refused")
	flags.Var(&s.grace, "gc-grace", "how long a bucket keeps an object after its last use")
	flags.Var(&s.keepAutomatic, "keep-automatic",
		"how long to keep the checkpoints that branch, rollback, merge and try make; 0 is for ever")
	flags.Var(&s.memory, "memory", "the most memory to use")
	flags.BoolVar(&s.salvage, "salvage", false,
		"restore a missing HEAD object; and if a synced change is damaged, "+
			"drop it and all later ones in order to start")
}

func (s *storeFlags) options(dataDir string) (opts engine.Options, err error) {
	if s.bucket != "" {
		if _, _, err := bucketspec.Parse(s.bucket); err != nil {
			return opts, usageError{err}
		}
		if err := bucketspec.CheckLocation(dataDir, s.bucket); err != nil {
			return opts, usageError{err}
		}
	}
	switch {
	case s.memory < engine.MinMemory:
		return opts, usagef("--memory must be at least %v", size(engine.MinMemory))
	case s.cacheSize < engine.MinCacheSize:
		return opts, usagef("--cache-size must be at least %v", size(engine.MinCacheSize))
	case s.journalSize < engine.MinJournalSize:
		return opts, usagef("--journal-size must be at least %v", size(engine.MinJournalSize))
	case s.takeOver && s.readOnly:
		return opts, usagef("--take-over replaces the bucket's owner and --read-only does not; pass one of them")
	}
	opts = engine.Options{
		Memory:        int64(s.memory),
		CacheSize:     int64(s.cacheSize),
		JournalSize:   int64(s.journalSize),
		TakeOver:      s.takeOver,
		ReadOnly:      s.readOnly,
		Salvage:       s.salvage,
		Alone:         s.alone,
		KeepAutomatic: cmp.Or(s.keepAutomatic.Duration, -time.Second),
		TakeOverWait:  cmp.Or(s.takeOverWait.Duration, -time.Second),
	}
	if s.grace.given {
		opts.Grace = cmp.Or(s.grace.Duration, -time.Second)
	}
	opts.Key, opts.OldKey, err = s.keys.read()
	return opts, err
}

type keyFlags struct{ file, oldFile string }

func (k keyFlags) read() (key, old []byte, err error) {
	if k.oldFile != "" && k.file == "" {
		return nil, nil, usagef("--old-key-file needs the new --key-file too")
	}
	key, err = readKey(k.file)
	if err == nil {
		old, err = readKey(k.oldFile)
	}
	return key, old, err
}

func readKey(path string) (_ []byte, err error) {
	if path != "" {
		if path, err = absolute(path); err != nil {
			return nil, err
		}
	}
	return node.ReadKey(path)
}
