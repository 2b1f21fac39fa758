package main

import (
	"context"
	"slices"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/transfer"
)

// layersLabel lists the starts of the digests of the layers that a files disk was made from. It is only a hint of where
// a later import may find the same data, since the server compares the bytes before it shares any.
const layersLabel = "image.layers"

// shareLayers labels the new disk with an image's layers, and chooses the disks that it will share data with.
func (im *importer) shareLayers(ctx context.Context, layerIDs []string) error {
	const maxLayers, digits = 48, 6
	var layers []string
	for _, id := range layerIDs[:min(len(layerIDs), maxLayers)] {
		layers = append(layers, id[:digits])
	}
	if im.disk.Labels == nil {
		im.disk.Labels = map[string]string{}
	}
	im.disk.Labels[layersLabel] = strings.Join(layers, ",")
	response, err := im.client.ListDisks(ctx, &coppicev1.ListDisksRequest{Labels: []string{layersLabel}})
	im.shareWith = disksWithLayers(response.GetDisks(), layers)
	return err
}

// disksWithLayers chooses disks that have some of the layers. First come those that bring a layer which the earlier
// ones lack. The rest may have files that were deleted from those.
func disksWithLayers(disks []*coppicev1.Disk, layers []string) []string {
	count := func(disk *coppicev1.Disk, wanted []string) (n int) {
		for layer := range strings.SplitSeq(disk.GetLabels()[layersLabel], ",") {
			if slices.Contains(wanted, layer) {
				n++
			}
		}
		return n
	}
	slices.SortStableFunc(disks, func(a, b *coppicev1.Disk) int { return count(b, layers) - count(a, layers) })
	var first, rest []string
	missing := slices.Clone(layers)
	for _, disk := range disks {
		if count(disk, missing) > 0 {
			first = append(first, disk.GetName())
			missing = slices.DeleteFunc(missing, func(layer string) bool { return count(disk, []string{layer}) > 0 })
		} else if count(disk, layers) > 0 {
			rest = append(rest, disk.GetName())
		}
	}
	chosen := slices.Concat(first, rest)
	return chosen[:min(len(chosen), transfer.MaxShareWith)]
}
