CORPUS ?= ../shared/corpus
NODES ?= target/nodes
MANAGER ?= target/release/capstan
MANAGER_CHART ?= charts/capstan
PEER_CHART ?= charts/capstan
WORKLOAD ?= simulated
RUNS ?= 3
CLUSTERS ?= 100
DEPLOYMENTS ?= 1
WORKERS ?= 10
PATCHES ?= 0
REST ?= 300
ROLL ?= true
FIRST_SEED ?= 0
SEEDS ?= 300
FUZZ_SECONDS ?= 180
SPECS_AT_ONCE ?= 2
IMG ?= capstan:dev
DOCKER ?= docker
UPSTREAM = CORE_MANAGER BOOTSTRAP_MANAGER CONTROL_PLANE_MANAGER TEST_EXTENSION CLUSTERCTL UPSTREAM_SOURCE CORPUS
E2E = E2E_SUITE DEV_MANAGER TEST_EXTENSION CLUSTERCTL UPSTREAM_SOURCE
CAPSTAN = cargo run --quiet --locked --release --

# Starts a command that runs integration tests with only loopback, and gives them the paths in the variables $(1).
define with_paths
@: $(foreach name,$(1),$(if $(wildcard $($(name))),,$(error set $(name) to a path that exists)))
@# These two install Helm and Kubernetes, which the rest cannot do without a network.
cargo test --locked --test integration -- helm_lint_passes kubectl_applies_the_folder_as_it_is
$(foreach name,$(1),$(name)="$(abspath $($(name)))") cargo test --locked --test external \
  --config 'target."cfg(unix)".runner="tests/loopback-only.sh"'
endef

.DEFAULT_GOAL := help
.PHONY: help build image up status down test test-long test-nodes conformance interop e2e providers bench chaos fuzz lint crds
.PHONY: test-alerts manual reference dist

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-12s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

build: ## Build target/release/capstan
	cargo build --locked --release

image: ## Build the container image IMG, with DOCKER
	$(DOCKER) build --build-arg CAPSTAN_COMMIT="$$(git rev-parse HEAD)" --tag "$(IMG)" .

dist: ## Build a release's files in target/dist: see docs/contributing/releasing.md
	.ci/dist

up: build ## Start the sandbox: a management cluster, the manager and the Cluster "demo"
	@$(CAPSTAN) sandbox up

status: ## Show the sandbox
	@$(CAPSTAN) sandbox status

down: ## Stop the sandbox and remove its data
	@$(CAPSTAN) sandbox down

test: ## Run the unit, integration and end-to-end tests
	cargo test --locked

test-alerts: ## Check with promtool that each alert fires when it should
	promtool test rules tests/alerts.yaml

test-long: conformance ## Run the slow checks: every template, upgrades, 500 Machines, packaging, and installing from a path and from git
	cargo test --locked --profile optimized --lib long:: -- --ignored
	CORPUS="$(abspath $(CORPUS))" cargo test --locked --test integration long:: -- --ignored --nocapture --test-threads=1
	cargo test --locked --test external released:: -- --ignored --nocapture
	tests/install.sh
	tests/image.sh

test-nodes: ## Run clusters of real kubelets and containerd, as root: see docs/contributing/real-nodes.md
	NODES="$(abspath $(NODES))" cargo test --locked --test external nodes::the_disks -- --ignored
	CLUSTERCTL="$(abspath $(CLUSTERCTL))" cargo test --locked --test external \
	  --config 'target."cfg(unix)".runner=["tests/nodes/isolate.sh", "$(abspath $(NODES))"]' \
	  nodes::$(ONLY) -- --ignored --skip nodes::the_disks --nocapture --test-threads=1

conformance: ## Compare with upstream's schemas and real providers' files, in CORPUS
	CORPUS="$(abspath $(CORPUS))" TEMPLATES="$(TEMPLATES)" cargo test --locked conformance:: -- --ignored

interop: ## Run against Cluster API v1.14.0's own programs: see docs/contributing/interop.md
	$(call with_paths,$(UPSTREAM)) interop::$(ONLY) -- --ignored --nocapture --test-threads=1

e2e: ## Run Cluster API v1.14.0's end-to-end suite against Capstan: see docs/contributing/e2e.md
	$(call with_paths,$(E2E)) e2e::$(ONLY) -- --ignored --test-threads=$(SPECS_AT_ONCE)

providers: ## Run real providers' controllers against Capstan: see docs/contributing/providers.md
	$(call with_paths,CLUSTERCTL UPSTREAM_SOURCE) providers::$(ONLY) -- --ignored --test-threads=1

bench: ## Measure MANAGER and PEER in turn over the life of CLUSTERS clusters: see docs/contributing/benchmark.md
	cargo test --locked --profile optimized --test integration -- helm_lint_passes kubectl_applies_the_folder_as_it_is
	$(foreach name,MANAGER_FLAGS MANAGER_CHART PEER_FLAGS PEER_CHART WORKLOAD RUNS CLUSTERS DEPLOYMENTS WORKERS PATCHES REST ROLL,$(name)="$($(name))") \
	  $(foreach name,MANAGER PEER BOOTSTRAP_MANAGER CONTROL_PLANE_MANAGER DEV_MANAGER CLUSTERCTL UPSTREAM_SOURCE,$(name)="$(abspath $($(name)))") \
	  cargo test --locked --profile optimized --test external \
	  --config 'target."cfg(unix)".runner="tests/loopback-only.sh"' bench:: -- --ignored --nocapture

chaos: ## Take SEEDS fleets through their lives under faults: see docs/contributing/chaos.md
	FIRST_SEED=$(FIRST_SEED) SEEDS=$(SEEDS) \
	  cargo test --locked --profile optimized --test integration chaos::many_seeds -- --ignored --nocapture

fuzz: ## Fuzz the parsers, each for FUZZ_SECONDS: see docs/contributing/chaos.md
	fuzz/run.sh $(FUZZ_SECONDS)

lint: ## Run rustfmt, clippy, cargo-deny, shellcheck and actionlint
	cargo fmt --all --check
	rustfmt --check --edition 2024 fuzz/fuzz_targets/*.rs
	cargo clippy --locked --all-targets --test external -- -D warnings
	cargo clippy --locked --package capstan-manager --no-default-features -- -D warnings
	cargo deny --locked check licenses bans sources
	shellcheck .ci/* fuzz/run.sh tests/*.sh tests/nodes/*.sh $(addprefix tests/nodes/machine/,init systemctl etcd) config/clusterctl/*.sh \
	  src/bootstrap/*.sh
	actionlint .github/workflows/*.yaml

crds: ## Regenerate crds/ from src/api
	rm -f crds/*.yaml
	cargo run --quiet --locked -- crds --dir crds

reference: ## Regenerate the manual's reference for the API, the commands and the flags
	rm -rf docs/reference/api
	cargo run --quiet --locked -- reference --dir docs/reference

manual: ## Build the manual in target/manual with mdBook, and check its links with lychee
	mdbook build docs
	lychee --offline --include-fragments --no-progress *.md 'docs/**/*.md'
