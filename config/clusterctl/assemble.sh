#!/usr/bin/env bash
# Writes the release files with which clusterctl installs Capstan. See docs/guides/clusterctl.md.
set -euo pipefail
[[ $# -gt 0 && $1 != -* ]] || { echo "usage: $0 FOLDER [flags for helm template]" >&2; exit 2; }

here=$(dirname "$0")
chart=$("${HELM:-helm}" template capstan "$here/../../charts/capstan" --namespace capi-system "${@:2}")

mkdir -p "$1"
folder=$(realpath "$1")
core="cluster-api/v1.14.0"
bootstrap="bootstrap-kubeadm/v1.14.0"
control_plane="control-plane-kubeadm/v1.14.0"
for release in "$core" "$bootstrap" "$control_plane"; do
  mkdir -p "$folder/$release"
  cp "$here/metadata.yaml" "$folder/$release/"
done

# clusterctl takes a provider's namespace from this object, and reads a single dollar sign as the start of a variable.
namespace=$'apiVersion: v1\nkind: Namespace\nmetadata: {name: capi-system}'
printf '%s\n' "$namespace" "$chart" | sed 's/\$/$$/g' >"$folder/$core/core-components.yaml"
# The core manager is both kubeadm providers too, so there is nothing more to install in their names.
echo "$namespace" >"$folder/$bootstrap/bootstrap-components.yaml"
echo "$namespace" >"$folder/$control_plane/control-plane-components.yaml"

quoted=${folder//\'/\'\'}
cat >"$folder/clusterctl.yaml" <<END
providers:
  - {name: cluster-api, type: CoreProvider, url: '$quoted/$core/core-components.yaml'}
  - {name: kubeadm, type: BootstrapProvider, url: '$quoted/$bootstrap/bootstrap-components.yaml'}
  - {name: kubeadm, type: ControlPlaneProvider, url: '$quoted/$control_plane/control-plane-components.yaml'}
END
