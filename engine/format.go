package engine

// format returns the version of the storage format that the engine may write. It never falls.
func (e *Engine) format() uint32 { return e.opts.newestFormat }
