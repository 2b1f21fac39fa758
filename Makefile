SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
AS_ROOT = $(if $(SUDO),-exec 'sudo -E env "PATH=$(PATH)"')
TOOLS := $(CURDIR)/bin/tools
export PATH := $(TOOLS)/bin:$(TOOLS)/python/bin:$(PATH):/usr/sbin:/sbin:$(TOOLS)/azurite/node_modules/.bin
export NODE_PATH := $(TOOLS)/javascript/node_modules
# This leaves out the GCS client's gRPC load balancing, which is a fifth of the program and is never used.
LEAN := disable_grpc_modules
# Every build has the same flags, so that they share Go's cache.
export GOFLAGS := $(shell go env GOFLAGS) -trimpath
# make lint runs go vet, which here would analyse every dependency again for each kind of build.
TEST := go test -vet=off
# The race detector needs cgo. With this tag, Pebble still uses the program's zstd, and no C library is compiled.
RACE_TAGS := $(LEAN),pebblegozstd
# e2e-deps installs these, which is far quicker than building them.
BUF = $(or $(wildcard $(TOOLS)/buf/bin/buf),go run github.com/bufbuild/buf/cmd/buf@v1.66.0)
GOLANGCI_LINT = $(or $(wildcard $(TOOLS)/lint/bin/golangci-lint),go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.12.2)
# The linter's cache names files by absolute path, so a cache shared with another checkout reports that one's files.
export GOLANGCI_LINT_CACHE := $(CURDIR)/bin/lint-cache
PROMTOOL := $(TOOLS)/prometheus/usr/bin/promtool
# These need neither Google's SDK nor Azure's, which would take minutes to build again for the race detector.
RACY := ./attach ./client ./engine/... ./fuse ./internal/backoff ./internal/bufpool ./internal/disk/... \
	./internal/host/... ./internal/lru ./internal/protocol/... ./internal/server/... ./nbd ./s3gw
# The race detector has nothing to find in those of them that neither start goroutines nor take locks.
SEQUENTIAL := %/acl %/diff3 %/filesys %/linkfs %/objectfs %/result %/slotfile
# Left to itself, the race detector maps new pages for each large allocation, which doubles its time in a virtual machine.
export GORACE ?= clear_shadow_mmap_threshold=1073741824
SEEDS ?= 10000
CLUSTER_SEEDS ?= 2000
FLEET_SEEDS ?= 2000
LINK_SEEDS ?= 5000
MERGE_SEEDS ?= 10000
FUZZTIME ?= 30s
SOAK_TIME ?= 30m

.PHONY: build guest base-image run cluster test race lint e2e outside e2e-deps soak cluster-soak fleet-soak link-soak merge-soak system-soak fuzz bench dist dist-test generate release-api clean

build: ## Write bin/coppice.
	CGO_ENABLED=0 go build -tags $(LEAN) -o bin/coppice ./cmd/coppice

guest: $(TOOLS)/kernel ## Write a guest for sandboxes to bin/guest, from Debian's kernel and busybox.
	scripts/build-guest "$(TOOLS)/kernel" bin/guest

base-image: bin/guest/base.tar ## Write a small Debian for sandboxes to bin/guest/base.tar.

bin/guest/base.tar:
	scripts/build-base-image "$@"

$(TOOLS)/kernel:
	scripts/fetch-kernel "$@"

bin/release-1/coppice:
	scripts/build-release d5f9a84 "$@"

run: build ## Serve a disk mounted at ./work.
	@bin/coppice serve --mount work:./work

cluster: build ## Run three nodes on this machine, with their data in ./cluster.
	@scripts/local-cluster bin/coppice cluster

# The compiler and the tests make much garbage in small heaps, so by default they collect far too often.
test race: export GOGC ?= 400
test race: export GOMEMLIMIT ?= 2GiB

test: ## Run the tests that need neither root nor outside programs.
	CGO_ENABLED=0 $(TEST) -timeout 25m -tags $(LEAN),fuzz,lockorder $(ARGS) ./...
	CGO_ENABLED=1 $(TEST) -race -short -timeout 25m -tags $(RACE_TAGS) $(ARGS) \
		$(filter-out $(SEQUENTIAL),$(shell go list $(RACY)))

race: ## Run all of those, in full, with the race detector.
	CGO_ENABLED=1 $(TEST) -race -timeout 0 -tags $(RACE_TAGS),fuzz,lockorder $(ARGS) ./...

lint: $(TOOLS)/python/bin/mypy
	CGO_ENABLED=0 $(GOLANGCI_LINT) run
	$(if $(wildcard $(PROMTOOL)),$(PROMTOOL) test rules e2e/testdata/alerts.yml)
	$(BUF) breaking --against api/released.binpb
	ruff check --no-cache && ruff format --no-cache --check
	mypy --strict --cache-dir /dev/null sdk/python/src examples

$(TOOLS)/python/bin/mypy:
	python3 -m venv "$(TOOLS)/python"
	"$(TOOLS)/python/bin/pip" install -q -U boto3 mypy pytest ruff setuptools

# Installing the package would start a server.
$(PROMTOOL):
	mkdir -p "$(TOOLS)/prometheus" && cd "$(TOOLS)/prometheus" && \
		{ apt-get download promtool 2> /dev/null || apt-get download prometheus; } && dpkg-deb -x ./*.deb .

e2e: guest base-image bin/release-1/coppice ## Run the tests that need root, /dev/fuse and the programs of e2e-deps.
	CGO_ENABLED=0 $(TEST) -tags $(LEAN),e2e$(MORE_TAGS) -count=1 -parallel 4 -timeout 40m -v $(AS_ROOT) ./e2e $(ARGS)
	$(if $(ARGS),,CGO_ENABLED=1 $(TEST) -race -tags "$(RACE_TAGS),e2e" -count=1 -v $(AS_ROOT) ./attach)

outside: MORE_TAGS := ,outside
outside: e2e ## Run those, with the outside suites that ARGS names.

e2e-deps: ## Install those programs, on Debian for amd64. Some need micromamba.
	$(SUDO) apt-get update
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
		acl bsdutils busybox-static bzip2 chromium cpio curl e2fsprogs fdisk fio fuse3 git iproute2 libarchive-tools \
		libnbd-bin lz4 mmdebstrap mount nftables openssl python3-venv qemu-system-x86 qemu-utils runsc s3cmd sqlite3 \
		util-linux xz-utils zstd \
		$(if $(shell command -v npm),,npm)
	$(MAKE) "$(TOOLS)/python/bin/mypy" "$(TOOLS)/kernel" "$(PROMTOOL)"
	test -d "$(TOOLS)/conda" || micromamba create -y -q -p "$(TOOLS)/conda" -c conda-forge awscli minio-server rclone
	test -d "$(TOOLS)/lint" || micromamba create -y -q -p "$(TOOLS)/lint" -c conda-forge golangci-lint=2.12.2
	test -d "$(TOOLS)/buf" || micromamba create -y -q -p "$(TOOLS)/buf" -c conda-forge buf=1.66.0
	mkdir -p "$(TOOLS)/bin" && ln -sf ../conda/bin/aws ../conda/bin/minio ../conda/bin/rclone "$(TOOLS)/bin"
	npm install --prefix "$(TOOLS)/azurite" --no-audit --no-fund azurite@3.35.0
	npm install --prefix "$(TOOLS)/javascript" --no-audit --no-fund vite@6 chokidar@4 e2b@2.52.0 \
		$(addprefix @aws-sdk/,client-s3@3 lib-storage@3 s3-presigned-post@3 s3-request-presigner@3)
	"$(TOOLS)/python/bin/pip" install -q -U e2b pyarrow watchdog
	python3 -m venv "$(TOOLS)/e2b-2.31" && "$(TOOLS)/e2b-2.31/bin/pip" install -q e2b==2.31.0

soak: ## Run the model test on many seeds.
	go test -timeout 0 -tags $(LEAN),lockorder -run TestRandomHistories ./engine -seeds $(SEEDS)

cluster-soak: ## Run the cluster's simulation on many seeds.
	go test -timeout 0 -tags $(LEAN),lockorder -run TestClusterHistories ./engine -cluster-seeds $(CLUSTER_SEEDS)

fleet-soak: ## Run the fleet's simulation on many seeds.
	go test -timeout 0 -tags $(LEAN),lockorder -run TestFleetHistories ./engine -fleet-seeds $(FLEET_SEEDS)

link-soak: ## Run the linked disk's model test on many seeds.
	go test -timeout 0 -tags $(LEAN),lockorder -run OfALinkedDisk ./engine -link-seeds $(LINK_SEEDS)

merge-soak: ## Run the model tests of diff and merge on many seeds.
	go test -timeout 0 -tags $(LEAN),lockorder -run 'Random.*Merges' ./engine -merge-seeds $(MERGE_SEEDS)

system-soak: MORE_TAGS := ,soak
system-soak: ARGS = -run TestSoak -timeout 0 -soak $(SOAK_TIME)
system-soak: e2e ## Keep every surface of three nodes busy, through kills and outages.

fuzz: ## Fuzz each decoder in turn.
	set -e; for target in $$(go test -tags fuzz -list '^Fuzz' ./fuzz | grep '^Fuzz'); do \
		go test -tags fuzz -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) ./fuzz; done

bench: build bin/release-1/coppice $(if $(shell command -v apt-get),guest) ## Measure the figures of docs/performance.md.
	go run -tags $(LEAN) ./bench $(ARGS)

dist: ## Write static archives for amd64 and arm64, with their checksums, to bin/dist.
	scripts/dist $(LEAN) bin/dist

dist-test: dist ## Run the main job from those, and from go install in a new clone.
	scripts/try-dist bin/dist

release-api: ## Take today's schemas, commands and flags for released ones, which lint and test then guard.
	CGO_ENABLED=0 go test -tags $(LEAN) ./cmd/coppice -run Released -release
	$(BUF) build --exclude-source-info -o api/released.binpb

generate: ## Regenerate code from the .proto files.
	$(BUF) generate

clean:
	rm -rf bin
