#!/usr/bin/env bash
# assemble.sh FOLDER VERSION BINARIES: makes FOLDER/VERSION, the disk of a machine that runs that Kubernetes version.
# Its system is Debian 13's, whose etcd has the health endpoints that kubeadm probes. Nothing is installed on this host.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
folder=$(realpath --canonicalize-missing "$1") version=$2 binaries=$3
system=$folder/system disk=$folder/$version
packages=(busybox-static containerd containernetworking-plugins curl etcd-client etcd-server nftables openssl)

# Both this and isolate.sh remove things below the folder, as root.
mkdir -p "$folder"
[[ -e $folder/.capstan-nodes || -z $(ls -A "$folder") ]] || { echo "$folder is not empty: name another" >&2 && exit 1; }
touch "$folder/.capstan-nodes"

download_system() {
  local apt=$folder/apt mirror options
  rm -rf "$apt" "$system"
  mkdir -p "$apt"/{lists,archives}/partial "$system"
  mirror=$(apt-get --print-uris update | sed -n "s|^'\(.*/debian\)/dists/.*|\1|p" | sed -n 1p)
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:?this needs a Debian host} trixie main" >"$apt/sources"
  touch "$apt/status"
  # The host's hooks would update its own package lists and caches.
  printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >"$apt/no-hooks"
  options=(-qq -c "$apt/no-hooks" -o "Dir::Etc::SourceList=$apt/sources" -o Dir::Etc::SourceParts=- -o "Dir::State=$apt"
    -o "Dir::State::Status=$apt/status" -o "Dir::Cache=$apt" -o "Dir::Log=$apt" -o APT::Sandbox::User=root)
  apt-get "${options[@]}" update
  apt-get "${options[@]}" install --download-only --no-install-recommends "${packages[@]}"
  for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" "$system"; done
  rm -rf "$apt" "${system:?}"/usr/share
  # As on a real host, only etcd's image has these.
  mv "$system"/usr/bin/{etcdctl,etcdutl} "$folder"
  ln -s --target-directory "$system" usr/{bin,sbin,lib,lib64}
  chroot "$system" /bin/busybox --install -s /usr/bin
  echo "${packages[*]}" >"$system/complete"
}

# pack_program IMAGE FILE...: an image with the system's libraries, its shell, and these programs.
pack_program() {
  local layer=$disk/layer
  mkdir -p "$layer/usr/local/bin"
  cp "${@:2}" "$layer/usr/local/bin"
  "$here/pack.sh" "$1" "$disk/images" '{"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"]}' "$disk/base" "$layer"
  rm -r "$layer"
}

[[ -e $system/complete && $(<"$system/complete") == "${packages[*]}" ]] || download_system
rm -rf "$disk"
cp -al "$system" "$disk"
mkdir -p "$disk"/{base,images,usr/local/bin,etc/containerd,dev,proc,sys,run,tmp,root,host}
cp "$binaries"/{kubeadm,kubelet} "$here"/machine/{init,systemctl} "$disk/usr/local/bin"
cp --remove-destination "$here/machine/containerd.toml" "$disk/etc/containerd/config.toml"

(cd "$system" && cp -al --parents bin sbin lib lib64 usr/lib64 usr/lib/*-linux-gnu usr/sbin/nft usr/bin/{busybox,sh,sleep} "$disk/base")
for image in $("$binaries/kubeadm" config images list --kubernetes-version "$version"); do
  name=${image##*/}
  case ${name%:*} in
  kube-*) pack_program "$image" "$binaries/${name%:*}" ;;
  etcd)
    # Kubernetes' images of etcd 3.5 have no etcdutl.
    if [[ $name == etcd:3.5.* ]]; then tool=etcdctl; else tool=etcdutl; fi
    cp "$system/usr/bin/etcd" "$disk/etcd-3.5"
    pack_program "$image" "$here/machine/etcd" "$disk/etcd-3.5" "$folder/$tool"
    ;;
  pause)
    "$here/pack.sh" "$image" "$disk/images" '{"Entrypoint": ["/bin/sleep", "inf"]}' "$disk/base"
    sed -i "s|PAUSE_IMAGE|$image|" "$disk/etc/containerd/config.toml"
    ;;
  esac
done
rm -r "$disk/base" "$disk/etcd-3.5"
