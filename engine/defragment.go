package engine

import (
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/volume"
)

// disksToDefragment returns them oldest first.
func (e *Engine) disksToDefragment() (disks []*volume.Volume) {
	e.catalog.RLock()
	defer e.catalog.RUnlock()
	for _, entry := range e.catalog.Select(mayDefragment) {
		disks = append(disks, entry.Volume)
	}
	return disks
}

// mayDefragment leaves out linked disks, whose data moves to their bucket anyway.
func mayDefragment(e *catalog.Entry) bool {
	isDisk := e.Info().HoldsFiles() && !e.IsCheckpoint() && e.Name() != "" && !e.Info().IsDeleted()
	return isDisk && e.Link() == nil
}
