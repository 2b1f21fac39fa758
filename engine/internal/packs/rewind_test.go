package packs

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/record"
)

func catalogOf(states ...*record.State) map[uint64]string {
	catalog := map[uint64]string{}
	for _, state := range states {
		state.Version = record.Version
		catalog[state.GetEntry().GetId()] = encodeState(state)
	}
	return catalog
}

func TestARewoundEntryRefersToNothingThatHasBeenPurged(t *testing.T) {
	const tenant, link, disk, kept, purged, restored, now = 2, 3, 4, 5, 6, 7, 1000
	tenantWith := func(quota int64, receipts ...*record.Receipt) *record.State {
		info := &record.Entry{Id: tenant, Kind: record.Kind_KIND_TENANT, Settings: &record.Settings{Quota: quota}}
		return &record.State{Entry: info, Receipts: receipts}
	}
	w := &Waiting{Before: catalogOf(
		tenantWith(1),
		&record.State{Entry: &record.Entry{Id: link, Kind: record.Kind_KIND_LINK}},
		&record.State{
			Entry:  &record.Entry{Id: disk, Parent: purged, ExpiresUnixNano: 10},
			Resume: &record.Resume{Running: &record.Try{Before: purged}},
		},
		&record.State{Entry: &record.Entry{Id: kept, Disk: disk, LinkedTo: link}},
		&record.State{Entry: &record.Entry{Id: purged, Disk: disk, Parent: kept}},
		&record.State{Entry: &record.Entry{Id: restored, DeletedUnixNano: 20}},
	)}
	states := catalogOf(
		tenantWith(2, &record.Receipt{First: disk}),
		&record.State{Entry: &record.Entry{Id: disk, TokensEndedThrough: 9}},
		&record.State{Entry: &record.Entry{Id: kept, Disk: disk}},
		&record.State{Entry: &record.Entry{Id: restored}},
	)
	w.rewind(states, now)
	require.Equal(t, catalogOf(
		tenantWith(2),
		&record.State{Entry: &record.Entry{Id: link, Kind: record.Kind_KIND_LINK}},
		&record.State{
			Entry: &record.Entry{Id: disk, Parent: kept, TokensEndedThrough: 9}, Resume: &record.Resume{}, Edited: true,
		},
		&record.State{Entry: &record.Entry{Id: kept, Disk: disk, LinkedTo: link}},
		&record.State{Entry: &record.Entry{Id: restored, DeletedUnixNano: now}},
	), states)
}
