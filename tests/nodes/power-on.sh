#!/usr/bin/env bash
# power-on.sh DISK NAME NUMBER: runs a machine at 10.77.0.NUMBER, until this process is killed. It needs isolate.sh.
set -euo pipefail
disk=$1 name=$2 number=$3
# The machine's root is this user of the host, so a kubelet cannot change the host's kernel settings or cgroups.
first_id=100000
# There is no registry, and kube-proxy stays at the old version until an upgrade of the control plane has ended.
for image in /mnt/v*/images/kube-proxy.tar; do
  version=${image#/mnt/}
  [[ $image -ef $disk/images/kube-proxy.tar ]] || ln "$image" "$disk/images/kube-proxy-${version%%/*}.tar"
done
find "$disk" \( -type d -o -links 1 \) -exec chown --no-dereference $first_id:$first_id {} +

unshare --user --net sleep 30 &
holder=$!
while [[ /proc/$holder/ns/net -ef /proc/$$/ns/net ]]; do sleep 0.05; done
echo "0 $first_id 65536" | tee /proc/$holder/{uid,gid}_map >/dev/null
ip link add "machine$number" up master machines type veth peer eth0 netns $holder
ip route replace "10.244.$number.0/24" via "10.77.0.$number"

cd "$disk"
# Changing the user clears a signal that was asked for earlier, so unshare asks for it last.
exec nsenter --target $holder --user --net \
  unshare --mount --pid --uts --ipc --fork --kill-child usr/bin/busybox sh usr/local/bin/init "$name" "$number"
