package oci

import (
	"errors"
	"fmt"
	"runtime"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

// Platform chooses among the images of an index, and is a flag's value. The zero Platform chooses Linux on this
// machine's architecture, but takes an image that offers no choice as it is.
type Platform struct{ chosen *v1.Platform }

// Set parses OS/ARCH or OS/ARCH/VARIANT.
func (p *Platform) Set(text string) error {
	platform, err := v1.ParsePlatform(text)
	if err != nil || platform.OS == "" || platform.Architecture == "" {
		return errors.New("a platform is OS/ARCH or OS/ARCH/VARIANT, such as linux/arm64")
	}
	p.chosen = platform
	return nil
}

func (p *Platform) String() string { return p.wanted().String() }

// Type names the value in a command's help.
func (*Platform) Type() string { return "OS/ARCH" }

// IsSet reports whether a platform was chosen.
func (p *Platform) IsSet() bool { return p.chosen != nil }

func (p *Platform) wanted() v1.Platform {
	if p.chosen != nil {
		return *p.chosen
	}
	return v1.Platform{OS: "linux", Architecture: runtime.GOARCH}
}

// usualVariants has the variant that an architecture means when it names none.
var usualVariants = map[string]string{"amd64": "v1", "arm64": "v8", "arm": "v7"}

func withVariant(p v1.Platform) v1.Platform {
	if p.Variant == "" {
		p.Variant = usualVariants[p.Architecture]
	}
	return p
}

func (p *Platform) accepts(offered v1.Platform) bool {
	return withVariant(offered).Satisfies(p.wanted())
}

// prefers reports whether a platform has the very variant that is meant.
func (p *Platform) prefers(offered v1.Platform) bool {
	return withVariant(offered).Satisfies(withVariant(p.wanted()))
}

func (p *Platform) notAmong(offered []string) error {
	return fmt.Errorf("it has no image for %s, only for %s; choose with --platform", p, strings.Join(offered, ", "))
}
