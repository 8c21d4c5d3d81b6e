#!/usr/bin/env bash
# Installs the aarch64 kit in an arm64 Debian root with no network, under qemu-user, streams ten-test
# through its node, and compares the decisions with the build host's.
# Usage: check-arm.sh [BUNDLE]; without BUNDLE, it trains `sar` on ten-train.
# It needs root, Linux 6.7, CHIPNODE_DATA, micromamba, and Debian's debootstrap, iproute2 and qemu-user-static.
set -euo pipefail
deploy_directory=$(dirname "$(realpath "$0")")
list_directory=${CHIPNODE_DATA:?must name the evaluation data}/lists
work_directory=$(realpath "$deploy_directory/..")/build/arm
qemu=$(command -v qemu-aarch64-static) || { echo "Install Debian's qemu-user-static." >&2; exit 1; }

# The root is only unpacked, which needs no emulator: Python runs without the packages' set-up scripts.
root=$("$deploy_directory/debian-root.sh" bookworm-arm64 bookworm --arch=arm64 --foreign)
# In a container, debootstrap's first stage leaves /proc as a symlink to itself.
[[ ! -L $root/proc ]] || { rm "$root/proc" && mkdir "$root/proc"; }
if [[ ! -e $root/.unpacked ]]; then
    for package in "$root"/var/cache/apt/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar --extract --keep-directory-symlink --directory "$root"
    done
    touch "$root/.unpacked"
fi

rm -rf --one-file-system "$work_directory" "${root:?}/target"
mkdir -p "$work_directory/binfmt" "$root/target"
bundle=${1:-$work_directory/ten.chipnode}
[[ $# == 1 ]] || chipnode train "$list_directory/ten-train.csv" --recipe sar --out "$bundle"
chipnode kit "$bundle" --arch aarch64 --out "$work_directory/kit.tar.gz"
tar --extract --file "$work_directory/kit.tar.gz" --directory "$root/target"
chipnode classify "$bundle" "$list_directory/ten-test.csv" --json >"$work_directory/native.jsonl"

# qemu 7 shows the build host's /proc/cpuinfo, on which onnxruntime crashes. This one describes a Cortex-A76.
for ((index = 0; index < $(nproc --all); index++)); do
    printf '%s\n' "processor : $index" "Features : fp asimd fphp asimdhp asimdrdm asimddp" "CPU implementer : 0x41" \
        "CPU architecture : 8" "CPU variant : 0x4" "CPU part : 0xd0b" "CPU revision : 1" ""
done >"$work_directory/cpuinfo"

run_on_target() {
    ip link set lo up
    mount --rbind /proc "$root/proc"
    mount --bind "$work_directory/cpuinfo" "$root/proc/cpuinfo"
    mount --rbind /sys "$root/sys"
    # In a user namespace, this binfmt_misc instance is private, so the host's is not modified.
    mount --types binfmt_misc none "$work_directory/binfmt"
    local elf_magic='\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00'
    local mask='\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'
    printf %s ":aarch64:M::$elf_magic:$mask:$qemu:F" >"$work_directory/binfmt/register"

    local chip_endpoint=tcp://127.0.0.1:6555 decision_endpoint=tcp://127.0.0.1:6556
    local run_in_target=(env --ignore-environment PATH=/usr/local/bin:/usr/bin ORT_DISABLE_TELEMETRY=1
        QEMU_CPU=cortex-a76 "$(command -v chroot)" "$root")
    "${run_in_target[@]}" /target/chipnode-aarch64/install.sh --root /target
    # Use lossless mode, because deadlines are meaningless under emulation.
    "${run_in_target[@]}" /target/usr/local/bin/chipnode serve --config /target/etc/chipnode/main.toml \
        --pull --listen $chip_endpoint --publish $decision_endpoint &
    chipnode send "$list_directory/ten-test.csv" --to $chip_endpoint --push --wait-s 600 &
    chipnode watch --connect $decision_endpoint --json --count "$(wc -l <"$work_directory/native.jsonl")" \
        >"$work_directory/arm.jsonl" &
    # `send` and `watch` exit on their own. If the node exits first, its failure fails the check.
    wait -n
    wait -n
}
export -f run_on_target
export list_directory qemu root work_directory
# The node is killed when the PID namespace exits.
unshare --map-root-user --mount --net --pid --fork --kill-child bash -euo pipefail -c run_on_target

python - "$work_directory/native.jsonl" "$work_directory/arm.jsonl" <<'PYTHON'
import json, sys

native, arm = ([json.loads(line) for line in open(path)] for path in sys.argv[1:])
arm.sort(key=lambda decision: decision["seq"])
pairs = list(zip(native, arm, strict=True))
keys = "outcome", "label", "best", "level", "fused", "reason", "model"
mismatches = [(expected, actual) for expected, actual in pairs if any(expected[key] != actual[key] for key in keys)]
for expected, actual in mismatches:
    print(expected["path"], {key: (expected[key], actual[key]) for key in keys if expected[key] != actual[key]})
max_difference = max(abs(expected["confidence"] - actual["confidence"]) for expected, actual in pairs)
print(f"{len(pairs) - len(mismatches)} of {len(pairs)} decisions are the same on aarch64.")
print(f"Confidence differs by {max_difference:.1e} at most.")
sys.exit(bool(mismatches))
PYTHON
