package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/store"
)

// Outlook is what a start would find.
//   - Readable is set if the data directory is sound, whatever is wrong with its store.
//   - Node is the data directory's name in its cluster, if it has one.
//   - Bucket is the one that the data directory last used. It is empty for none, or for the folder inside it.
//   - HasStore is set if the bucket of the Options holds one, and IsOurs if that is the data directory's.
type Outlook = store.Outlook

// Preflight fails as a start would for a data directory that it cannot read, or a bucket or a key that does not go with
// it. It changes nothing and takes no lock, so a server may be running. It does not replay the journal. With no
// directory, it judges the bucket alone. With neither a bucket nor a key, it does not ask for a key.
func Preflight(ctx context.Context, dir string, opts Options) (outlook Outlook, err error) {
	if err := opts.fillDefaults(dir); err != nil {
		return outlook, err
	}
	return store.Preflight(ctx, dir, opts.forStore())
}
