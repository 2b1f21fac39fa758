package catalog

import (
	"cmp"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// An image is a checkpoint that every tenant may branch. Its record's image_files names the entry that those branches
// start from. That is the checkpoint itself, or a nameless copy that holds only its files. Package history makes the
// copy.

// ImageFiles returns the entry that an image's branches start from, or nil if that has yet to be chosen. It needs the
// catalog locked, as do the next three.
func (c *Catalog) ImageFiles(image *Entry) *Entry { return c.entries[image.Info().GetImageFiles()] }

// imageCopy returns the nameless copy of a checkpoint's files, or nil if it has none.
func (c *Catalog) imageCopy(checkpoint *Entry) *Entry {
	if files := c.ImageFiles(checkpoint); files != checkpoint {
		return files
	}
	return nil
}

// isImageCopy reports whether a nameless entry holds the files of an image, and so must outlast a restart.
func (c *Catalog) isImageCopy(e *Entry) bool {
	for _, image := range c.images {
		if c.ImageFiles(image) == e {
			return true
		}
	}
	return false
}

// imagesIn returns the images among an entry and its checkpoints.
func (c *Catalog) imagesIn(e *Entry) (images []*Entry) {
	for _, image := range c.images {
		if image == e || c.DiskOf(image) == e {
			images = append(images, image)
		}
	}
	return images
}

// Unshare is Edit, and also has the op end the entry's being an image, if it is one.
func (ch *Change) Unshare(e *Entry) *record.Entry {
	info := ch.Edit(e)
	info.Image, info.ImageFiles = false, 0
	if files := ch.catalog.imageCopy(e); files != nil {
		ch.Drop(files.ID())
	}
	return info
}

// Images describes the images, in order of name.
func (c *Catalog) Images(caller *auth.Caller) (images []Checkpoint) {
	c.RLock()
	defer c.RUnlock()
	for _, image := range c.images {
		images = append(images, c.DescribeCheckpoint(caller, image))
	}
	slices.SortFunc(images, func(a, b Checkpoint) int { return cmp.Compare(a.Ref.String(), b.Ref.String()) })
	return images
}
