package store

// Evict does what a full cache would: it deletes the flushed segments and the chunks, and evicts hot copies down to a
// limit. That limit lasts until the next flush.
func (p Probe) Evict(hotLimit int64) {
	s := p.s
	s.cache.SetLimit(0)
	s.sizeCaches(false)
	if set := s.hotSet(); set != nil {
		set.SetLimit(hotLimit)
		set.Store()
	}
}
