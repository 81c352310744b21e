#!/bin/sh
# Runs each fuzz target for $1 seconds. Needs cargo-fuzz, jq and a C++ compiler. Findings go to fuzz/artifacts/.
set -eu
cd "$(dirname "$0")"
seconds=${1:-180}
recorded=../src/gotemplate/recorded

# The recorded cases use every function and every kind of scalar.
seed() {
  mkdir -p "corpus/$1"
  number=0
  jq -r ".$1 | @base64" "$2" | while read -r case; do
    number=$((number + 1))
    printf %s "$case" | base64 -d >"corpus/$1/recorded-$number"
  done
}
seed template "$recorded/templates.jsonl"
seed yaml "$recorded/yaml.jsonl"

# `cargo install --git` refuses a repository that has a second Cargo.toml with binaries, so this one is not committed.
cp Cargo.toml.in Cargo.toml
# The same versions as in the manager.
cp ../Cargo.lock .
# The parsers have no unsafe code, so they need no sanitizer, and so no nightly compiler.
export RUSTC_BOOTSTRAP=1
for target in ${TARGETS:-template yaml conversion}; do
  cargo fuzz run --dev --sanitizer none --fuzz-dir . "$target" -- \
    -max_total_time="$seconds" -max_len=2048 -timeout=30 -rss_limit_mb=512
done
