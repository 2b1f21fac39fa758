package store

import (
	"errors"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/internal/errs"
)

// isOutage reports whether an error says that the bucket fails for now, and not that it has refused this server.
func isOutage(err error) bool { return errors.Is(err, errs.ErrBucket) && !backends.Permanent(err) }
