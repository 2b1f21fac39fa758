package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"unicode"

	"github.com/spf13/pflag"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/node"
)

// clusterFlags are the flags of serve that make it one node of a cluster.
type clusterFlags struct {
	node, zone, keyFile string
	peers               peersFlag
}

func (c *clusterFlags) addTo(flags *pflag.FlagSet) {
	flags.StringVar(&c.node, "node", "", "run as the node of this `name` in a cluster")
	flags.StringVar(&c.zone, "zone", "",
		"the `name` of this node's failure domain, such as a rack or an availability zone")
	flags.Var(&c.peers, "peers", "the cluster's nodes, each with its --listen address")
	flags.StringVar(&c.keyFile, "cluster-key-file", "", "the `file` with the secret that the nodes share")
}

// cluster returns the cluster that the flags describe, or nil for a single server.
func (c *clusterFlags) cluster(listen, bucket string) (_ *node.Cluster, err error) {
	if c.node+c.zone+c.keyFile == "" && len(c.peers) == 0 {
		return nil, nil
	}
	cluster := &node.Cluster{
		Node: strings.TrimSpace(c.node), Zone: strings.ToLower(strings.TrimSpace(c.zone)), Peers: c.peers,
	}
	var missing []string
	for _, f := range [][2]string{
		{"--node", cluster.Node}, {"--zone", cluster.Zone}, {"--peers", c.peers.String()},
		{"--cluster-key-file", c.keyFile},
		{"--listen", listen}, {"--bucket", bucket},
	} {
		if f[1] == "" {
			missing = append(missing, f[0])
		}
	}
	if len(missing) > 0 {
		return nil, usagef("a node of a cluster also needs %s", strings.Join(missing, ", "))
	}
	if err := engine.CheckName(cluster.Node); err != nil {
		return nil, usagef("--node: %w", err)
	}
	if !slices.ContainsFunc(c.peers, func(p engine.Peer) bool { return p.Name == cluster.Node }) {
		host, _, _ := net.SplitHostPort(listen)
		if ip, _ := netip.ParseAddr(host); host == "" || ip.IsUnspecified() {
			return nil, usagef("--peers must say where the others reach this node, as in %s=HOST:PORT", cluster.Node)
		}
		if err := c.peers.add(engine.Peer{Name: cluster.Node, Address: listen}); err != nil {
			return nil, usagef(
				"--peers does not list %s, and its --listen address cannot be used instead: %w", cluster.Node, err)
		}
		cluster.Peers = c.peers
	}
	cluster.Key, err = readKey(c.keyFile)
	return cluster, err
}

// peersFlag collects NAME=HOST:PORT values, separated by commas or spaces.
type peersFlag []engine.Peer

func (p *peersFlag) Set(value string) error {
	value = strings.NewReplacer(" = ", "=", "= ", "=", " =", "=").Replace(value)
	for _, text := range strings.FieldsFunc(value, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		peer, err := parsePeer(text)
		if err != nil {
			return err
		}
		if err := p.add(peer); err != nil {
			return err
		}
	}
	return nil
}

func (p *peersFlag) add(peer engine.Peer) error {
	for _, other := range *p {
		if other.Name == peer.Name {
			return fmt.Errorf("two nodes are named %q", peer.Name)
		}
		if other.Address == peer.Address {
			return fmt.Errorf("two nodes have the address %s", peer.Address)
		}
	}
	*p = append(*p, peer)
	return nil
}

// parsePeer parses NAME=HOST:PORT. The address may also be a URL, as for --server.
func parsePeer(text string) (engine.Peer, error) {
	name, address, _ := strings.Cut(strings.TrimSpace(text), "=")
	address = strings.TrimSuffix(strings.TrimPrefix(strings.TrimPrefix(address, "https://"), "http://"), "/")
	if host, port, err := net.SplitHostPort(address); err != nil || host == "" || port == "" {
		return engine.Peer{}, errors.New("write each node as NAME=HOST:PORT, as in a=10.0.0.1:7070")
	}
	return engine.Peer{Name: name, Address: address}, engine.CheckName(name)
}

func (p *peersFlag) String() string {
	var texts []string
	for _, peer := range *p {
		texts = append(texts, peer.Name+"="+peer.Address)
	}
	return strings.Join(texts, ",")
}

func (*peersFlag) Type() string { return "NAME=ADDR,..." }
