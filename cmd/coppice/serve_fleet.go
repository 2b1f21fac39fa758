package main

import (
	"fmt"
	"strings"

	"github.com/spf13/pflag"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/node"
)

// fleetFlags are the flags of serve that let its cluster join a fleet.
type fleetFlags struct{ keyFile, region string }

func (f *fleetFlags) addTo(flags *pflag.FlagSet) {
	flags.StringVar(&f.keyFile, "fleet-key-file", "", "the `file` with the secret that the clusters of a fleet share")
	flags.StringVar(&f.region, "region", "", "the `name` of the region that this cluster of a fleet is in")
}

// fleet returns what the flags describe, or nil for a server with no fleet key.
func (f *fleetFlags) fleet(listen string) (*node.Fleet, error) {
	region := strings.ToLower(strings.TrimSpace(f.region))
	switch {
	case f.keyFile == "" && region == "":
		return nil, nil
	case f.keyFile == "":
		return nil, usagef("--region is for a cluster of a fleet, so it also needs --fleet-key-file")
	case listen == "":
		return nil, usagef("a node of a fleet also needs --listen, at which the other clusters reach it")
	}
	if err := engine.CheckName(region); region != "" && err != nil {
		return nil, usagef("--region: %w", err)
	}
	key, err := readKey(f.keyFile)
	if err != nil {
		return nil, fmt.Errorf("--fleet-key-file: %w", err)
	}
	return &node.Fleet{Key: key, Region: region}, nil
}
