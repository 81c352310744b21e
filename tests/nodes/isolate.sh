#!/usr/bin/env bash
# isolate.sh FOLDER COMMAND...: runs COMMAND in new network, mount and PID namespaces, with FOLDER at /mnt and a bridge
# that leads nowhere. However it ends, the kernel ends every process inside, and with them every mount and interface.
set -euo pipefail

if (($$ != 1)); then
  ((EUID == 0)) || { echo "real nodes need root, to map a range of user IDs" >&2 && exit 1; }
  [[ -e $1/.capstan-nodes ]] || { echo "assemble.sh did not make '$1'" >&2 && exit 1; }
  trap 'rm -rf "$1/run"' EXIT
  rm -rf "$1/run"
  mkdir -p "$1/run"
  unshare --net --mount --pid --fork --kill-child --mount-proc "$0" "$@"
  exit
fi

# A machine's root is nobody here, and may be unable to reach FOLDER by its own path.
mount --bind "$1" /mnt
ip link set lo up
ip link add machines type bridge
ip address add 10.77.0.1/24 dev machines
# A second endpoint, for a cluster that comes back behind another load balancer.
ip address add 10.77.0.254/24 dev machines
ip link set machines up
# These are per network namespace. The bridge's address routes between the machines' Pods.
echo 1 >/proc/sys/net/ipv4/ip_forward
# Not by exec: as process 1, this shell reaps the orphans.
TMPDIR=/mnt/run "${@:2}"
exit
