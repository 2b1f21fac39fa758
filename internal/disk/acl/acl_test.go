package acl

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/errs"
)

func TestAnACLThatLinuxWouldRefuseIsInvalid(t *testing.T) {
	owner, group, other := Entry{Tag: Owner}, Entry{Tag: OwningGroup}, Entry{Tag: Other}
	for name, list := range map[string]ACL{
		"no entries":        {},
		"no owner":          {group, other},
		"two owners":        {owner, owner, group, other},
		"a user, no mask":   {owner, {Tag: User, ID: 1}, group, other},
		"a user with no id": {owner, {Tag: User, ID: NoID}, group, {Tag: Mask}, other},
		"an unknown tag":    {owner, group, other, {Tag: 3}},
		"other permissions": {owner, group, {Tag: Other, Permissions: 8}},
	} {
		_, err := Parse(list.Encode())
		require.ErrorIs(t, err, errs.ErrInvalid, name)
	}
	whole := ACL{owner, group, other}.Encode()
	for length := range len(whole) {
		_, err := Parse(whole[:length])
		require.ErrorIs(t, err, errs.ErrInvalid, "%d bytes", length)
	}
}

func TestTheGroupBitsOfAModeAreTheMaskIfThereIsOne(t *testing.T) {
	masked, err := New([]Entry{{Other, 1, 0}, {Mask, 5, 0}, {User, 7, 9}, {OwningGroup, 2, 0}, {Owner, 6, 0}})
	require.NoError(t, err)
	require.EqualValues(t, 0o2651, masked.ApplyTo(0o2777))
	want := ACL{{Owner, 7, NoID}, {User, 7, 9}, {OwningGroup, 2, NoID}, {Mask, 4, NoID}, {Other, 0, NoID}}
	require.Equal(t, want, masked.WithMode(0o740))

	plain, err := New([]Entry{{Owner, 6, 0}, {OwningGroup, 2, 0}, {Other, 1, 0}})
	require.NoError(t, err)
	require.EqualValues(t, 0o621, plain.ApplyTo(0))
	require.False(t, plain.IsExtended())
}
