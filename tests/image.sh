#!/usr/bin/env bash
# Tries the Dockerfile with no container runtime. Runs its RUN lines on the files that .dockerignore lets through,
# then runs the result as its USER, in a read-only root that holds nothing else, against a real API server.
#
# tests/image.sh BINARY packs BINARY and skips the release build.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
binary=${1:+$(realpath "$1")}
scratch=$(mktemp -d)
manager=

sandbox() {
  "$scratch/capstan" sandbox "$@" --dir "$scratch/sandbox"
}

clean_up() {
  if [[ $manager ]]; then
    kill -s KILL "$manager" || true
    cat "$scratch/log"
  fi
  if [[ -d $scratch/sandbox ]]; then sandbox down; fi
  chmod -R u+w "$scratch"
  rm -rf "$scratch"
}
trap clean_up EXIT

# The arguments of each instruction with this name, one to a line.
instructions() {
  sed -e ':join' -e '/\\$/{N; s/\\\n//; b join}' "$checkout/Dockerfile" | sed -n "s/^$1 //p"
}

cd "$checkout"
if [[ -z $binary ]]; then cargo build --locked; fi
cp "${binary:-target/debug/capstan}" "$scratch/capstan"
mkdir "$scratch/src"
sed -n 's/^!//p' .dockerignore | xargs cp -R -t "$scratch/src"

cd "$scratch/src"
mapfile -t steps < <(instructions RUN)
if [[ $binary ]]; then
  install -D "$binary" target/release/capstan
  steps=("${steps[@]:1}")
else
  # Reuses the checkout's release build of the dependencies.
  ln -s "$checkout/target" target
fi
for step in "${steps[@]}"; do sh -c "$step"; done
echo "The image holds $(du -sh root | cut -f 1):"
find root -type f -printf '  /%P\n'
if [[ -z $binary ]] && root/capstan sandbox --help &>/dev/null; then
  echo "the image has the sandbox" >&2
  exit 1
fi

# What a kubelet gives a Pod. tests/chart.rs is the test of its rights.
sandbox up --bare >/dev/null
PATH=$(sandbox status -o json | sed -n 's/.*"binDir": *"\([^"]*\)".*/\1/p'):$PATH
export KUBECONFIG=$scratch/sandbox/kubeconfig KUBECACHEDIR=$scratch/cache
kubectl create clusterrolebinding image --clusterrole=cluster-admin --serviceaccount=default:default
account=root/var/run/secrets/kubernetes.io/serviceaccount
mkdir -p $account
kubectl create token default | tr -d '\n' >$account/token
printf default >$account/namespace
kubectl config view --raw -o jsonpath='{.clusters[0].cluster.certificate-authority-data}' | base64 -d >$account/ca.crt
IFS=: read -r host port < <(kubectl config view -o jsonpath='{.clusters[0].cluster.server}{"\n"}' | cut -d / -f 3)
chmod -R a=rX root

IFS=: read -r user group < <(instructions USER)
if ((EUID == 0)); then
  enter=("$(command -v chroot)" "--userspec=$user:$group" root)
else
  enter=("$(command -v unshare)" "--map-user=$user" "--map-group=$group" --root=root)
fi
read -r -a start < <({ instructions ENTRYPOINT && instructions CMD; } | tr -d '[]",' | xargs)
env -i KUBERNETES_SERVICE_HOST="$host" KUBERNETES_SERVICE_PORT="$port" "${enter[@]}" "${start[@]}" --leader-elect \
  --health-addr="$host:9440" --diagnostics-address="$host:8443" --webhook-port=0 2>"$scratch/log" &
manager=$!

kubectl create -f - <<YAML
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: trial}
spec:
  controlPlaneEndpoint: {host: 127.0.0.1, port: 6443}
YAML
kubectl wait cluster/trial --for=jsonpath='{.status.phase}' --timeout=60s
kubectl --kubeconfig=/dev/null --server="http://$host:9440" get --raw /readyz
kubectl --server="https://$host:8443" --insecure-skip-tls-verify --token="$(<$account/token)" get --raw /metrics >"$scratch/metrics"
grep -q '^controller_runtime_reconcile_total' "$scratch/metrics"
kill "$manager"
wait "$manager"
manager=
if grep ERROR "$scratch/log"; then exit 1; fi
echo "The image's files run as user $user"
