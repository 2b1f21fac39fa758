# `make generate` runs buf with this file. The generated code is committed.
version: v2
plugins:
  - local: [go, run, google.golang.org/protobuf/cmd/protoc-gen-go]
    out: .
    opt: module=github.com/coppicefs/coppice
  - local: [go, run, connectrpc.com/connect/cmd/protoc-gen-connect-go]
    out: .
    opt: [module=github.com/coppicefs/coppice, package_suffix=, simple]
