package engine

// storeFormat returns the version of the storage format that the engine may write. It never falls.
func (e *Engine) storeFormat() uint32 { return e.opts.newestFormat }
