package egress

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"time"
)

// Authority signs the certificates that guests are shown when the proxy terminates TLS. Only guests trust it.
type Authority struct{ certificate tls.Certificate }

// NewAuthority returns a certificate and its key, as PEM.
func NewAuthority() ([]byte, error) {
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: "Coppice sandbox proxy"},
		NotBefore:             time.Now().AddDate(0, 0, -1),
		NotAfter:              time.Now().AddDate(50, 0, 0),
		KeyUsage:              x509.KeyUsageCertSign,
		IsCA:                  true,
		BasicConstraintsValid: true,
		MaxPathLenZero:        true,
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	private, err := x509.MarshalPKCS8PrivateKey(key)
	return append(asPEM("CERTIFICATE", certificate), asPEM("PRIVATE KEY", private)...), err
}

// ParseAuthority parses the PEM text that NewAuthority returned.
func ParseAuthority(text []byte) (*Authority, error) {
	own, err := tls.X509KeyPair(text, text)
	return &Authority{own}, err
}

// Certificate returns the authority's certificate, as PEM.
func (a *Authority) Certificate() string { return string(asPEM("CERTIFICATE", a.certificate.Leaf.Raw)) }

func asPEM(kind string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})
}

func (a *Authority) issue(host string) (tls.Certificate, error) {
	template := &x509.Certificate{
		NotBefore:   time.Now().AddDate(0, 0, -1),
		NotAfter:    time.Now().AddDate(0, 0, 7),
		Subject:     pkix.Name{Organization: []string{"Coppice"}},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	if address := net.ParseIP(host); address != nil {
		template.IPAddresses = []net.IP{address}
	} else {
		template.DNSNames = []string{host}
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return tls.Certificate{}, err
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, a.certificate.Leaf, key.Public(),
		a.certificate.PrivateKey)
	return tls.Certificate{Certificate: [][]byte{certificate}, PrivateKey: key}, err
}
