#!/usr/bin/env bash
# pack.sh IMAGE FOLDER CONFIG LAYER...: writes an image archive to FOLDER. CONFIG is JSON, and each LAYER is a folder.
set -euo pipefail
image=$1 folder=$(realpath "$2") config=$3
work=$(mktemp -d -p "$folder")
trap 'rm -r "$work"' EXIT

files=() digests=()
for layer in "${@:4}"; do
  file=${#files[@]}.tar
  # With nothing left to chance, a layer that images share is stored once.
  tar --create --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --file "$work/$file" --directory "$layer" .
  files+=("\"$file\"")
  digests+=("\"sha256:$(sha256sum <"$work/$file" | cut -d ' ' -f 1)\"")
done

IFS=,
cat >"$work/config.json" <<END
{"os": "linux", "architecture": "$(dpkg --print-architecture)", "config": $config,
 "rootfs": {"type": "layers", "diff_ids": [${digests[*]}]}}
END
echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$image\"], \"Layers\": [${files[*]}]}]" >"$work/manifest.json"
name=${image##*/}
tar --create --file "$folder/${name%:*}.tar" --directory "$work" .
