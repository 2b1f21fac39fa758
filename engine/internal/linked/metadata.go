package linked

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file converts between a file's attributes and an object's metadata.
const (
	stampName = "coppicewrite"

	// maxVersionBytes keeps a record of an object within one item of a tree.
	maxVersionBytes = 300
	metadataPrefix  = "x-amz-meta-"
)

func entryOf(o *record.Plain) backends.Entry {
	object := backends.Object{Key: o.GetKey(), Size: o.GetSize(), Version: backends.Version(o.GetTag())}
	return backends.Entry{Object: object, VersionID: o.GetVersionId()}
}

func plainOf(e backends.Entry) *record.Plain {
	o := &record.Plain{Key: e.Key, Tag: string(e.Version), Size: e.Size, ModifiedUnixNano: e.Modified.UnixNano()}
	if len(e.VersionID) <= maxVersionBytes {
		o.VersionId = e.VersionID
	}
	return o
}

// conditionFor returns the condition that a key still holds an object, or with nil that it still holds none.
func conditionFor(e *backends.Entry) backends.Condition {
	return backends.Condition{Absent: e == nil, Version: backends.Version(tagOf(e))}
}

// tagOf returns an object's version, which is empty for no object.
func tagOf(e *backends.Entry) string {
	if e == nil {
		return ""
	}
	return string(e.Version)
}

// folder describes a folder that has no marker, or whose marker has not been looked for.
func (l *Link) folder(key string) *record.Plain {
	return &record.Plain{Key: key, ModifiedUnixNano: l.created}
}

func (l *Link) defaultTraits(o *record.Plain) *record.Traits {
	t := &record.Traits{Mode: syscall.S_IFDIR | 0o755, Uid: l.settings.GetUid(), Gid: l.settings.GetGid()}
	if !linkfs.IsFolder(o.GetKey()) {
		// The time is cut to whole seconds, since only a listing gives an object's time more precisely than that.
		t.Mode, t.ModifiedSeconds = syscall.S_IFREG|0o644, o.GetModifiedUnixNano()/1e9
	}
	return t
}

// provisional gives default attributes to an object whose metadata has not been read.
func (l *Link) provisional(o *record.Plain) linkfs.Found {
	o.Traits = l.defaultTraits(o)
	return linkfs.Found{Plain: o, Provisional: true}
}

// fromMetadata describes an object from its metadata, and ignores any values that make no sense.
func (l *Link) fromMetadata(e backends.Entry) linkfs.Found {
	f := linkfs.Found{Plain: plainOf(e), Headers: pairsOf(e.Properties), Unreadable: e.Archived}
	f.Traits = l.defaultTraits(f.Plain)
	readTraits(e.Properties.Metadata, f.Traits)
	return f
}

func isSymlink(o *record.Plain) bool {
	return o.GetTraits().GetMode()&syscall.S_IFMT == syscall.S_IFLNK
}

// withTraits returns properties that have a file's traits, and nothing that described other content.
func (l *Link) withTraits(p backends.Properties, t *record.Traits, sameContent bool) backends.Properties {
	metadata := map[string]string{}
	maps.Copy(metadata, p.Metadata)
	delete(metadata, stampName)
	if !sameContent {
		dropChecksums(metadata)
	}
	writeTraits(metadata, t, l.defaultTraits(&record.Plain{}))
	p.Metadata = metadata
	return p
}

func headerFields(h *backends.Headers) map[string]*string {
	return map[string]*string{
		"Cache-Control": &h.CacheControl, "Content-Disposition": &h.ContentDisposition,
		"Content-Encoding": &h.ContentEncoding,
		"Content-Language": &h.ContentLanguage, "Content-Type": &h.ContentType,
	}
}

// pairsOf returns the headers that the S3 surface shows for an object.
func pairsOf(p *backends.Properties) (pairs []objectfs.Pair) {
	for name, value := range headerFields(&p.Headers) {
		if *value != "" {
			pairs = append(pairs, objectfs.Pair{Name: name, Value: *value})
		}
	}
	for name, value := range p.Metadata {
		if !slices.Contains([]string{modeName, uidName, gidName, mtimeName, stampName}, name) {
			pairs = append(pairs, objectfs.Pair{Name: metadataPrefix + strings.ToLower(name), Value: value})
		}
	}
	slices.SortFunc(pairs, func(a, b objectfs.Pair) int { return cmp.Compare(a.Name, b.Name) })
	return pairs
}

// propertiesOf is the inverse of pairsOf.
func propertiesOf(pairs []objectfs.Pair) backends.Properties {
	p := backends.Properties{Metadata: map[string]string{}}
	fields := headerFields(&p.Headers)
	for _, pair := range pairs {
		if name, isMetadata := strings.CutPrefix(pair.Name, metadataPrefix); isMetadata {
			p.Metadata[name] = pair.Value
		} else if field := fields[pair.Name]; field != nil {
			*field = pair.Value
		}
	}
	return p
}

// stamp goes in the metadata of each object that the linked disk writes. If the reply is lost, it shows that the
// object is ours and not an outsider's, and which state of which inode it holds.
type stamp struct {
	nonce               string
	ino                 filesys.Ino
	changes, traitsHash uint64
	// extends is set if the object starts with the bytes of the one that it replaced, and states rely on that.
	extends bool
}

const stampFormat = "%s %x %x %x %t"

func (s stamp) String() string {
	return fmt.Sprintf(stampFormat, s.nonce, s.ino, s.changes, s.traitsHash, s.extends)
}

// stampOf returns an object's stamp, and reports whether the stamp has the given nonce.
func stampOf(e *backends.Entry, nonce string) (s stamp, ok bool) {
	if e == nil || nonce == "" {
		return s, false
	}
	_, err := fmt.Sscanf(e.Properties.Metadata[stampName], stampFormat, &s.nonce, &s.ino, &s.changes, &s.traitsHash,
		&s.extends)
	return s, err == nil && s.nonce == nonce
}
