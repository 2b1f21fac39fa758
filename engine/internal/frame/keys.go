package frame

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"slices"

	"github.com/coppicefs/coppice/internal/errs"
)

const (
	keySize = 32
	// MinSecret is the length in bytes of the shortest key that a user may give.
	MinSecret = 16
)

// NewKey returns a random key for AES-256.
func NewKey() []byte {
	key := make([]byte, keySize)
	_, _ = rand.Read(key) // It never fails.
	return key
}

// DeriveKey returns the AES-256 key that a secret has for one purpose.
func DeriveKey(secret []byte, purpose string) []byte {
	return must(hkdf.Key(sha256.New, secret, nil, purpose, keySize))
}

func derive(secret []byte, purpose string) cipher.Block {
	return must(aes.NewCipher(DeriveKey(secret, purpose)))
}

// NewAEAD returns a secret's cipher for one purpose. It draws its own nonces.
func NewAEAD(secret []byte, purpose string) cipher.AEAD {
	return must(cipher.NewGCMWithRandomNonce(derive(secret, purpose)))
}

// Keyring is a store's data keys, end to end and oldest first. The user's key only wraps them, so
// changing it rewrites no pack. It is empty for a store that is not encrypted.
type Keyring []byte

// Newest returns the number of the key that seals new objects. It is zero for an empty keyring.
func (k Keyring) Newest() uint32 { return uint32(len(k) / keySize) }

// Extended returns the keyring with a new random key.
func (k Keyring) Extended() Keyring { return slices.Concat(k, NewKey()) }

// Codec returns the Codec for an object that the numbered key seals.
func (k Keyring) Codec(name string, number uint32) (Codec, error) {
	switch {
	case number == 0:
		return NewCodec(name, nil), nil
	case number > k.Newest():
		return Codec{}, errs.New(errs.ErrDamaged, "%s needs data key %d, and the store has %d", name, number,
			k.Newest())
	}
	return NewCodec(name, k[(number-1)*keySize:][:keySize]), nil
}

func wrapper(secret []byte) cipher.AEAD { return NewAEAD(secret, "coppice keyring") }

// Wrap encrypts the keyring under a user's key, and authenticates other bytes along with it.
func (k Keyring) Wrap(secret, along []byte) []byte {
	if len(k) == 0 {
		return nil
	}
	return wrapper(secret).Seal(nil, nil, k, along)
}

// Unwrap is the inverse of Wrap. It reports false for any other secret.
func Unwrap(wrapped, secret, along []byte) (Keyring, bool) {
	k, err := wrapper(secret).Open(nil, nil, wrapped, along)
	return k, err == nil
}
