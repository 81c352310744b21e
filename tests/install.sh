#!/usr/bin/env bash
# Packages the committed tree, installs it from a path and from git, and brings the example up with each binary
# from a folder outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
export CARGO_TARGET_DIR="$checkout/target"

clean_up() {
  for root in "$scratch"/*/; do
    if [[ -d $root/sandbox ]]; then "$root/bin/capstan" sandbox down --dir "$root/sandbox"; fi
  done
  rm -rf "$scratch"
}
trap clean_up EXIT

try_install() {
  local root="$scratch/$1" kubectl ready
  shift
  cargo install --locked --root "$root" "$@"
  cd "$root"
  bin/capstan sandbox up --dir sandbox
  bin/capstan sandbox status --dir sandbox -o json >status.json
  kubectl=$(sed -n 's/.*"binDir": *"\([^"]*\)".*/\1/p' status.json)/kubectl
  bin/capstan kubeconfig demo --kubeconfig sandbox/kubeconfig >demo.kubeconfig
  ready=$("$kubectl" --kubeconfig demo.kubeconfig get nodes --no-headers | awk '$2 == "Ready"' | wc -l)
  if ((ready != 3)); then
    echo "expected 3 Ready Nodes, found $ready" >&2
    return 1
  fi
  bin/capstan sandbox down --dir sandbox
}

# Cargo takes a packaged crate for one that it has built before if the version is the same, so this starts from nothing.
CARGO_PROFILE_DEV_DEBUG=false cargo package --locked --workspace --manifest-path "$checkout/Cargo.toml" --target-dir "$scratch/package"
try_install path --path "$checkout"
# Cargo would take the crates that it has just built from the path for those from git, and compile nothing.
cargo clean --release --workspace --manifest-path "$checkout/Cargo.toml"
try_install git --git "file://$checkout"
echo "cargo package and both installs work"
