package engine

import "github.com/coppicefs/coppice/engine/internal/volume"

// disksToDefragment leaves out linked disks, whose data moves to their bucket anyway.
func (e *Engine) disksToDefragment() (disks []*volume.Volume) {
	e.catalog.RLock()
	defer e.catalog.RUnlock()
	for entry := range e.catalog.All() {
		info := entry.Info()
		isDisk := info.HoldsFiles() && !entry.IsCheckpoint() && entry.Name() != "" && !info.IsDeleted()
		if isDisk && entry.Link() == nil {
			disks = append(disks, entry.Volume)
		}
	}
	return disks
}
