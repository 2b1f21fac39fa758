package s3gw

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

type attributes struct {
	ETag         string `xml:",omitempty"`
	Checksum     *checksumAttribute
	ObjectParts  *partsAttribute
	StorageClass gofakes3.StorageClass `xml:",omitempty"`
	ObjectSize   *int64
}

type checksumAttribute struct {
	Checksum     *checksumElement
	ChecksumType string
}

type partsAttribute struct {
	PartsCount, PartNumberMarker, NextPartNumberMarker, MaxParts int
	IsTruncated                                                  bool
	Parts                                                        []listedPart `xml:"Part"`
}

func (r *request) getAttributes() error {
	names := strings.FieldsFunc(strings.Join(r.Header["X-Amz-Object-Attributes"], ","), func(c rune) bool {
		return c == ',' || c == ' '
	})
	d, err := r.describe(slices.Contains(names, "ObjectParts"))
	if err != nil {
		return err
	}
	var a attributes
	for _, name := range names {
		switch name {
		case "ETag":
			a.ETag = d.ETag
		case "StorageClass":
			a.StorageClass = gofakes3.StorageStandard
		case "ObjectSize":
			a.ObjectSize = &d.Size
		case "Checksum":
			if d.Algorithm != "" {
				a.Checksum = &checksumAttribute{elementOf(d.Algorithm, d.Checksum), checksumType(d.Sums)}
			}
		case "ObjectParts":
			if a.ObjectParts, err = r.partsAttribute(d); err != nil {
				return err
			}
		default:
			return failf(gofakes3.ErrInvalidArgument, "%.40q is not an object attribute", name)
		}
	}
	r.setHeader("Last-Modified", d.Modified.UTC().Format(http.TimeFormat))
	r.setVersion(d.Object)
	return r.replyXML("GetObjectAttributesResponse", a)
}

func (r *request) partsAttribute(d engine.Description) (a *partsAttribute, err error) {
	if len(d.Parts) == 0 {
		return nil, nil
	}
	a = &partsAttribute{PartsCount: len(d.Parts)}
	a.MaxParts, err = parseCount("x-amz-max-parts", r.Header.Get("X-Amz-Max-Parts"), maxPage)
	if err == nil {
		a.PartNumberMarker, err = parseCount("x-amz-part-number-marker",
			cmp.Or(r.Header.Get("X-Amz-Part-Number-Marker"), "0"), engine.MaxParts)
	}
	for _, p := range d.Parts {
		if p.Number <= a.PartNumberMarker {
			continue
		}
		a.IsTruncated = len(a.Parts) == a.MaxParts
		if a.IsTruncated {
			break
		}
		listed := listedPart{PartNumber: p.Number, Size: p.Size}
		if p.Checksum != "" {
			listed.Checksum = elementOf(d.Algorithm, p.Checksum)
		}
		a.Parts, a.NextPartNumberMarker = append(a.Parts, listed), p.Number
	}
	return a, err
}
