package hostcache

// limit returns the most host space that the segments may take now.
func (d *disk) limit() int64 {
	total, free := d.measure(d.folder)
	if total == 0 {
		return d.size
	}
	return min(d.size, d.hostSpace+free-min(total/10, maxHostReserve))
}

// makeRoom evicts segments until there is room for so many more bytes and pieces, and reports whether there is.
//
// A segment that is mostly hot goes to the end of the queue instead, but for at most one round of all segments. From
// any other, the hot pieces are copied to the current segment. That needs space before it frees any, so the cache
// normally stays a little below its limit.
func (d *disk) makeRoom(bytes int64, pieces int) bool {
	limit := d.limit()
	target := limit - 2*d.size/segmentsPerCache
	maySpare := len(d.finished)
	for d.hostSpace+bytes > target || d.pieces+pieces > d.maxPieces || len(d.finished) > maxSegments {
		if len(d.finished) == 0 {
			if d.current == nil {
				return false
			}
			d.finishCurrent()
			continue
		}
		oldest := d.finished[0]
		d.finished = d.finished[1:]
		hot, hotBytes := d.hotPieces(oldest)
		isMostlyHot := hotBytes > oldest.dataSize/2
		if isMostlyHot && maySpare > 0 {
			maySpare--
			d.finished = append(d.finished, oldest)
			continue
		}
		d.unlist(oldest)
		if !isMostlyHot {
			d.copyPieces(oldest, hot, limit)
		}
		d.remove(oldest)
	}
	return true
}

// hotPieces returns those of a segment's pieces that have earned another round, and their size on disk.
func (d *disk) hotPieces(s *segment) (hot []span, bytes int64) {
	c := d.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, at := range s.pieces {
		if at.earnsRound() && c.onDisk.lists(at) {
			hot = append(hot, *at)
			bytes += sealedSize(int64(at.length))
		}
	}
	return hot, bytes
}

// copyPieces appends pieces of an old segment to the current one. It gives up at the limit, or if a write fails.
func (d *disk) copyPieces(from *segment, pieces []span, limit int64) {
	b := &d.batch
	b.reset()
	for i, at := range pieces {
		from.copyTo(b, at)
		if i < len(pieces)-1 && !d.isFullBatch(len(b.pieces), int64(len(b.data))) {
			continue
		}
		if d.hostSpace+hostSpaceFor(len(b.pieces), int64(len(b.data))) > limit || d.append(b) != nil {
			return
		}
		b.reset()
	}
}
