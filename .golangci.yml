version: "2"
run:
  build-tags: [disable_grpc_modules, e2e, fuzz, lockorder, outside, soak]
linters:
  default: standard
  enable: [errorlint, lll, misspell, nilerr, unconvert, unparam]
  settings:
    lll: {line-length: 120, tab-width: 4}
    errcheck:
      # Deferred closes of what was only read, or whose outcome a sync has already reported.
      exclude-functions:
        - (io.Closer).Close
        - (net.Conn).Close
        - (*os.File).Close
        - (*os.Root).Close
        - os.RemoveAll
        - (*github.com/schollz/progressbar/v3.ProgressBar).Close
        - (*github.com/coppicefs/coppice/engine.Engine).Close
        - (*github.com/coppicefs/coppice/engine.File).Close
        - (*github.com/coppicefs/coppice/engine.Files).Close
        - (*github.com/coppicefs/coppice/engine/internal/objects.Content).Close
        - (*github.com/coppicefs/coppice/engine/internal/objects.Reader).Close
  exclusions:
    rules:
      # These functions are the values of a table, whose type sets their results.
      - {linters: [unparam], path: internal/protocol/transfer/(open|save)\.go, text: is always nil}
formatters:
  enable: [gofmt, goimports]
