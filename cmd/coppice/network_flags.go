package main

import (
	"crypto/tls"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/coppicefs/coppice/internal/server/node"
)

// networkFlags are the flags of serve that open it to the network.
type networkFlags struct {
	control, nbd, s3, certFile, keyFile string
	e2b, e2bDomain                      string
	s3Region, metricsTokenFile          string
	s3Domains                           []string
}

func (n *networkFlags) addTo(flags *pflag.FlagSet) {
	flags.StringVar(&n.control, "listen", "", "also serve the control API on this TCP `address`; clients need a token")
	flags.StringVar(&n.nbd, "nbd", "", "also serve NBD on this TCP `address`; clients need a token")
	flags.StringVar(&n.s3, "s3", "", "serve S3 on this TCP `address`; clients need a token")
	flags.StringSliceVar(&n.s3Domains, "s3-domain", nil, "accept S3 requests whose host name is BUCKET.`NAME`")
	flags.StringVar(&n.s3Region, "s3-region", "",
		"the region `name` to report to S3 clients, which may sign for any region")
	flags.StringVar(&n.e2b, "e2b", "",
		"serve the E2B API and sandboxes' ports on this TCP `address`; clients need a token")
	flags.StringVar(&n.e2bDomain, "e2b-domain", "",
		"tell E2B clients that a sandbox's port is at PORT-ID.`NAME` (default the name that they called)")
	flags.StringVar(&n.metricsTokenFile,
		"metrics-token-file", "", "let the secret in this `file` read /metrics, and nothing else")
	flags.StringVar(&n.certFile, "tls-cert", "",
		"require TLS on --listen, --nbd, --s3 and --e2b, with the PEM certificates in this `file`")
	flags.StringVar(&n.keyFile, "tls-key", "", "the PEM `file` with the certificate's key")
}

func (n *networkFlags) network(insecure bool) (network node.Network, err error) {
	network = node.Network{
		Control: n.control, NBD: n.nbd, S3: n.s3, S3Region: n.s3Region, S3Domains: n.s3Domains, Insecure: insecure,
		E2B: n.e2b, E2BDomain: n.e2bDomain,
	}
	if network.MetricsToken, err = readKey(n.metricsTokenFile); err != nil {
		return network, fmt.Errorf("--metrics-token-file: %w", err)
	}
	if (n.certFile == "") != (n.keyFile == "") {
		return network, usagef("--tls-cert and --tls-key must be given together")
	}
	if n.certFile == "" {
		return network, nil
	}
	certificates, err := readFile(n.certFile)
	if err != nil {
		return network, err
	}
	key, err := readFile(n.keyFile)
	if err != nil {
		return network, err
	}
	pair, err := tls.X509KeyPair(certificates, key)
	if err != nil {
		return network, fmt.Errorf("%s and %s are not a certificate and its key: %w", n.certFile, n.keyFile, err)
	}
	network.TLS = &tls.Config{Certificates: []tls.Certificate{pair}}
	return network, nil
}
