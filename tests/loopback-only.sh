#!/usr/bin/env bash
# Runs a command in a new network namespace that has only loopback.
set -euo pipefail
exec unshare --user --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
