#!/usr/bin/env bash
# Installs the kit under a real systemd, in an emulated x86-64 machine with no network card, and tests
# the service through faults, upgrades and a reboot. The steps are in service-trial.sh.
# Usage: check-service.sh BUNDLE CHIP_FILE
# It needs root, micromamba, and Debian's debootstrap, e2fsprogs and qemu-system-x86.
set -euo pipefail
[[ $# == 2 ]] || { echo "usage: check-service.sh BUNDLE CHIP_FILE" >&2; exit 2; }
deploy_directory=$(dirname "$(realpath "$0")")
work_directory=$(realpath "$deploy_directory/..")/build/service
root=$("$deploy_directory/debian-root.sh" bookworm-systemd bookworm --arch=amd64 \
    --include=linux-image-cloud-amd64,systemd-sysv,udev)

rm -rf --one-file-system "$work_directory"
mkdir -p "$work_directory"
cp --archive "$root" "$work_directory/disk"
chipnode kit "$1" --arch x86_64 --out "$work_directory/disk/root/kit.tar.gz"
install -D "$2" "$work_directory/disk/root/chips/$(basename "$2")"
cp "$deploy_directory/service-trial.sh" "$work_directory/disk/root"
cat >"$work_directory/disk/etc/systemd/system/trial.service" <<'UNIT'
[Unit]
After=multi-user.target
SuccessAction=reboot
FailureAction=poweroff
[Service]
Type=oneshot
ExecStart=/root/service-trial.sh
StandardOutput=tty
TTYPath=/dev/ttyS1
UNIT
mkfs.ext4 -q -d "$work_directory/disk" "$work_directory/disk.img" 4G
rm -rf --one-file-system "$work_directory/disk"

timeout 3000 qemu-system-x86_64 -cpu max -m 2G -nic none -display none -monitor none \
    -serial "file:$work_directory/console.log" -serial stdio \
    -drive "file=$work_directory/disk.img,format=raw,if=virtio" \
    -kernel "$root/vmlinuz" -initrd "$root/initrd.img" \
    -append "root=/dev/vda rw console=ttyS0 systemd.wants=trial.service" </dev/null | tee "$work_directory/trial.log"
grep -q "^all passed" "$work_directory/trial.log"
