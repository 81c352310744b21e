# The caller sets: config, url, sha256, key, bump, and store_ca unless the host's own CAs are to be used.
# shellcheck shell=sh disable=SC2154
set -eu
umask 077

# Ignition runs this at each boot until kubeadm has succeeded, and the member may be serving even though it has not.
if [ -e /etc/kubernetes/manifests/etcd.yaml ]; then
  echo "This host has an etcd member already." >&2
  exit 1
fi

# The member must have the name and the peer URL that kubeadm will give it, or no second member could join.
manifests=$(mktemp -d)
KUBEADM_INIT_DRYRUN_DIR=$manifests kubeadm init phase etcd local --dry-run --config "$config" >/dev/null
# An older kubeadm makes folders of its own in there.
manifest=$(find "$manifests" -name etcd.yaml)
setting() {
  sed -n "s/^ *$1//p" "$manifest" | tail -n 1 | grep .
}
name=$(setting '- --name=')
peer=$(setting '- --initial-advertise-peer-urls=')
data=$(setting '- --data-dir=')
image=$(setting 'image: ')
rm -r "$manifests"

mkdir -p "$data"
work=$(mktemp -d "$data/restore.XXXXXX")
mounted=
trap '[ -z "$mounted" ] || ctr --namespace k8s.io images unmount --rm "$mounted"; rm -rf "$work"' EXIT

# A host with another container runtime than containerd needs an etcdutl of its own.
if ! program=$(command -v etcdutl); then
  ctr --namespace k8s.io images list --quiet | grep -qxF "$image" || kubeadm config images pull --config "$config"
  mounted=$(mktemp -d)
  ctr --namespace k8s.io images mount "$image" "$mounted"
  # Kubernetes' images of etcd 3.5 have only etcdctl, and the etcdctl of 3.6 cannot restore.
  program=$mounted/usr/local/bin/etcdutl
  [ -x "$program" ] || program=$mounted/usr/local/bin/etcdctl
fi

set -- --fail --silent --show-error --retry 10 --retry-connrefused --speed-limit 1024 --speed-time 120
if [ -n "$store_ca" ]; then
  echo "$store_ca" >"$work/ca.crt"
  set -- "$@" --cacert "$work/ca.crt"
fi
curl "$@" --output "$work/stored" "$url"
echo "$sha256  $work/stored" | sha256sum -c
openssl enc -d -aes-256-ctr -K "$key" -iv 00000000000000000000000000000000 -in "$work/stored" | gzip -d >"$work/snapshot.db"
rm "$work/stored"

"$program" snapshot restore "$work/snapshot.db" --data-dir "$work/data" --name "$name" --initial-cluster "$name=$peer" \
  --initial-advertise-peer-urls "$peer" --bump-revision "$bump" --mark-compacted

# A disk that outlives its host may hold the only copy of the writes since the snapshot.
[ ! -e "$data/member" ] || mv "$data/member" "$data/member-before-restore-$(date +%s)"
mv "$work/data/member" "$data/member"
