# `make lint` holds the schemas to api/released.binpb.
version: v2
modules:
  - path: .
    excludes: [bin]
breaking:
  use: [FILE]
