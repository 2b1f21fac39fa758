package engine

// storeFormat returns the version of the storage format that the engine may write. It never falls. A cluster goes on
// writing the old one until every member can read the new.
func (e *Engine) storeFormat() uint32 {
	if e.group != nil {
		return e.group.Settings().StoreFormat()
	}
	return e.opts.newestFormat
}
