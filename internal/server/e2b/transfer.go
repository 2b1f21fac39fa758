package e2b

import (
	"cmp"
	"compress/gzip"
	"errors"
	"io"
	"mime"
	"net/http"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// This file moves the contents of files, which the SDKs do with plain HTTP.

func download(w http.ResponseWriter, r *http.Request) {
	v := visitOf(r.Context())
	// A browser must not run what a guest has written.
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	body := &startedWriter{Writer: w}
	err := v.GetGuestFile(r.Context(), &coppicev1.ReadGuestFileRequest{At: v.at(r.URL.Query().Get("path"))}, body)
	if err != nil && body.started {
		panic(http.ErrAbortHandler) // The client must not take part of the file for the whole.
	}
	if err != nil {
		writeError(w, forSDK(err))
	}
}

type startedWriter struct {
	io.Writer
	started bool
}

func (s *startedWriter) Write(p []byte) (int, error) {
	s.started = true
	return s.Writer.Write(p)
}

// written describes a file that has been uploaded.
type written struct {
	Name     string            `json:"name"`
	Type     string            `json:"type"`
	Path     string            `json:"path"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

func upload(w http.ResponseWriter, r *http.Request) {
	v, files, metadata := visitOf(r.Context()), []written{}, map[string][]byte{}
	for name := range r.Header {
		if key, isMetadata := strings.CutPrefix(strings.ToLower(name), "x-metadata-"); isMetadata {
			metadata[key] = []byte(r.Header.Get(name))
		}
	}
	err := eachUpload(r, func(path string, content io.Reader) error {
		if path == "" {
			return invalid("the file's path is missing")
		}
		file, err := v.PutGuestFile(r.Context(), &coppicev1.WriteGuestFileRequest{
			At: v.at(path), AttributePrefix: metadataPrefix, Attributes: metadata,
		}, content)
		entry := entryOf(file)
		files = append(files, written{entry.GetName(), "file", entry.GetPath(), entry.GetMetadata()})
		return err
	})
	if err != nil {
		writeError(w, forSDK(err))
		return
	}
	writeJSON(w, http.StatusOK, files)
}

// eachUpload calls write for the one file that is a request's body, or for each file in its form.
func eachUpload(r *http.Request, write func(path string, content io.Reader) error) (err error) {
	switch encoding := r.Header.Get("Content-Encoding"); encoding {
	case "", "identity":
	case "gzip":
		if r.Body, err = gzip.NewReader(r.Body); err != nil {
			return invalid("the body is not gzip: %w", err)
		}
	default:
		return unsupported("the content encoding " + encoding)
	}
	path := r.URL.Query().Get("path")
	if !strings.HasPrefix(r.Header.Get("Content-Type"), "multipart/") {
		return write(path, r.Body)
	}
	form, err := r.MultipartReader()
	if err != nil {
		return invalid("the form is not valid: %w", err)
	}
	for {
		part, err := form.NextPart()
		if errors.Is(err, io.EOF) && errors.Unwrap(err) == nil { // A form that is cut off gives a wrapped EOF.
			return nil
		}
		if err != nil {
			return invalid("the form is not valid: %w", err)
		}
		// Part.FileName would drop the directories.
		_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		if part.FormName() != "file" {
			continue
		}
		if err := write(cmp.Or(path, unescapeFileName(disposition["filename"])), part); err != nil {
			return err
		}
	}
}

// unescapeFileName undoes what HTML's forms do to a name.
var unescapeFileName = strings.NewReplacer("%22", `"`, "%0A", "\n", "%0D", "\r").Replace
