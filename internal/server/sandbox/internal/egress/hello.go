package egress

import (
	"bytes"
	"crypto/sha256"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"slices"
)

// This file reads the parts of a TLS handshake that are not encrypted.

// These numbers are from RFC 8446.
const (
	recordHeaderBytes, messageHeaderBytes = 5, 4

	recordChangeCipherSpec, recordHandshake, recordApplicationData = 20, 22, 23

	// maxHelloBytes bounds the records of one ClientHello, which real clients keep to a few kilobytes.
	maxHelloBytes = 64 << 10
)

// accessDeniedAlert is the record with which a server refuses a client.
var accessDeniedAlert = []byte{21, 3, 3, 0, 2, 2, 49}

const errBadHello = refusal("the tunnel began as TLS, but not with a ClientHello that can be read")

// readRecord returns one TLS record, with its header.
func readRecord(r io.Reader) ([]byte, error) {
	record := make([]byte, recordHeaderBytes)
	if _, err := io.ReadFull(r, record); err != nil {
		return nil, err
	}
	record = append(record, make([]byte, binary.BigEndian.Uint16(record[3:]))...)
	_, err := io.ReadFull(r, record[recordHeaderBytes:])
	return record, err
}

// readHello returns the records of one ClientHello, however many it is split into. They hold nothing else.
func readHello(r io.Reader) (records []byte, err error) {
	var message []byte
	for len(records) < maxHelloBytes {
		record, err := readRecord(r)
		if err != nil {
			return nil, err
		}
		if record[0] != recordHandshake {
			return nil, errBadHello
		}
		records, message = append(records, record...), append(message, record[recordHeaderBytes:]...)
		if len(message) < messageHeaderBytes {
			continue
		}
		length := messageHeaderBytes + int(binary.BigEndian.Uint32(message)&0xffffff)
		if len(message) == length {
			return records, nil
		}
		if len(message) > length {
			return nil, errBadHello
		}
	}
	return nil, errBadHello
}

// parseHello has crypto/tls read a ClientHello, and stops the handshake there.
func parseHello(records []byte) (*tls.ClientHelloInfo, error) {
	var hello *tls.ClientHelloInfo
	config := &tls.Config{GetConfigForClient: func(info *tls.ClientHelloInfo) (*tls.Config, error) {
		hello = info
		return nil, errors.ErrUnsupported
	}}
	_ = tls.Server(replayConn{readerConn{in: bytes.NewReader(records)}}, config).Handshake() // It always fails.
	if hello == nil {
		return nil, errBadHello
	}
	return hello, nil
}

// replayConn is a connection that yields bytes which were read earlier, and drops what is written to it.
type replayConn struct{ readerConn }

func (replayConn) Write(b []byte) (int, error) { return len(b), nil }

// encryptsName reports whether a hello has Encrypted Client Hello, or its forerunner, Encrypted SNI.
func encryptsName(hello *tls.ClientHelloInfo) bool {
	const encryptedClientHello, encryptedServerName = 0xfe0d, 0xffce
	return slices.Contains(hello.Extensions, encryptedClientHello) ||
		slices.Contains(hello.Extensions, encryptedServerName)
}

// retryWatch is written what a host sends, and detects whether that begins with a HelloRetryRequest.
type retryWatch struct {
	start []byte
	// asked yields the answer once enough bytes have arrived. It is closed when the host's data ends.
	asked chan bool
}

// A HelloRetryRequest is a ServerHello with this value in its random field, which follows a version of two bytes.
var retryRandom = sha256.Sum256([]byte("HelloRetryRequest"))

func (w *retryWatch) Write(b []byte) (int, error) {
	const randomAt = recordHeaderBytes + messageHeaderBytes + 2
	const needed = randomAt + len(retryRandom)
	if missing := needed - len(w.start); missing > 0 {
		w.start = append(w.start, b[:min(len(b), missing)]...)
		if len(w.start) == needed {
			w.asked <- bytes.Equal(w.start[randomAt:], retryRandom[:])
		}
	}
	return len(b), nil
}
