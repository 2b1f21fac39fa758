package sandbox

import (
	"context"
	"crypto/rand"
)

// sealingKeyFile is among the records, so that what one node seals opens on another, and after a restore.
const sealingKeyFile = "sealing.key"

// SealingKey returns the secret that seals the access tokens of sandboxes, or nil if the store has none yet. It is read
// each time, so two nodes that both make one at once soon agree.
func (h *Host) SealingKey(ctx context.Context) ([]byte, error) {
	return h.records.read(ctx, sealingKeyFile)
}

// EnsureSealingKey is like SealingKey, but makes the secret if there is none.
func (h *Host) EnsureSealingKey(ctx context.Context) ([]byte, error) {
	unlock, err := h.lock(ctx, key{name: sealingKeyFile})
	if err != nil {
		return nil, err
	}
	defer unlock()
	secret, err := h.SealingKey(ctx)
	if secret != nil || err != nil {
		return secret, err
	}
	secret = make([]byte, 32)
	_, _ = rand.Read(secret) // rand.Read never fails.
	return secret, h.records.write(ctx, sealingKeyFile, secret)
}
