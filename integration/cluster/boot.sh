#!/usr/bin/env bash
# The first process of a stand-in node, in new mount and PID namespaces. It enters the root
# directory $1, which gets the machine's /usr read-only, the images in $2, and each further
# argument NAME=PATH as /usr/local/bin/NAME.
set -euo pipefail
root=$1 images=$2
shift 2

mount --bind "$root" "$root"
cd "$root"
mkdir -p dev images old proc run/systemd/system sys tmp usr var/lib var/log opt
ln -s usr/bin usr/sbin usr/lib usr/lib64 .
ln -s ../run var/run
# The manager's pod expects the node's root directory here.
ln -s . host
mount --bind -o ro /usr usr
mount --bind -o ro "$images" images
mount --bind stand-in/local usr/local
if [ -d usr/lib/systemd ]; then
    mount -t tmpfs none usr/lib/systemd
fi
for program in "$@"; do
    touch "usr/local/bin/${program%%=*}"
    mount --bind -o ro "${program#*=}" "usr/local/bin/${program%%=*}"
done
mount --rbind /dev dev
mount --rbind /sys sys
mount -t proc proc proc
pivot_root . old
cd /
hash -r
umount --lazy /old

systemctl start containerd.service kubelet.service
touch /run/booted
# Waiting reaps the orphans.
while true; do
    sleep infinity &
    wait
done
