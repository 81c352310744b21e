#!/usr/bin/env bash
# Runs a command in a new network namespace that has only loopback. It also gets its own copy of /etc/hosts, to which a
# test may add the names of Services.
set -euo pipefail
HOSTS_FILE=$(mktemp)
export HOSTS_FILE
trap 'rm "$HOSTS_FILE"' EXIT
cat /etc/hosts >"$HOSTS_FILE"
# shellcheck disable=SC2016 # The inner shell expands them.
unshare --user --map-root-user --net --mount \
  sh -c 'ip link set lo up && mount --bind "$HOSTS_FILE" /etc/hosts && exec "$@"' sh "$@"
