package nbd

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
)

func TestAFlushIsExpectedOnlyWhileEachWriteHasHadOne(t *testing.T) {
	requests := map[rune]nbdwire.Request{
		'w': {Command: nbdwire.CmdWrite}, 'f': {Command: nbdwire.CmdFlush}, 'r': {Command: nbdwire.CmdRead},
	}
	for commands, want := range map[string]bool{
		"wfwfwfwfw": true, "wwwfwfwfwfw": true, "wfwfwfw": false, "wfwfwfwf": false, "wfwfwfwfww": false,
		"wfwfwfwfrw": false, "fffffffw": false,
	} {
		var h flushHabit
		for _, command := range commands {
			h.note(requests[command])
		}
		require.Equal(t, want, h.pairs == habitPairs && h.wrote, commands)
	}
}
