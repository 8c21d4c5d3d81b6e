#!/usr/bin/env bash
# The test steps that check-service.sh runs in its virtual machine at each boot. Never run this on a real host.
set -euo pipefail
[[ -e /root/kit.tar.gz && -e /etc/systemd/system/trial.service ]]
trap 'echo "failed: $BASH_COMMAND"; journalctl --no-pager -n 30 -u "chipnode@*"' ERR
export ORT_DISABLE_TELEMETRY=1
cd /root
unit=chipnode@main

get_main_pid() { systemctl show --value --property MainPID $unit; }

wait_for_restart() {
    until [[ $(get_main_pid) != "$1" ]] && systemctl is-active --quiet $unit; do sleep 1; done
}

assert_node_classifies() {
    timeout 300 chipnode watch --connect tcp://127.0.0.1:6556 --keys /etc/chipnode/keys --count 1 --json >decision &
    while kill -0 $! 2>/dev/null; do
        chipnode send chips --to tcp://127.0.0.1:6555 --keys /etc/chipnode/keys 2>/dev/null
    done
    wait $!
    grep -q '"level":[1-9]' decision
    echo "ok: the node classifies $1"
}

if [[ -e rebooted ]]; then
    assert_node_classifies "after a reboot"
    echo "all passed"
    exec systemctl poweroff
fi

tar xf kit.tar.gz
mkdir /etc/chipnode
# Apply what the default config's comments suggest: bind all interfaces, and enable CURVE and recording.
sed -E 's/^# (keys|record) =/\1 =/; s/127.0.0.1:555/0.0.0.0:655/; s/^budget-ms.*/budget-ms = 60000/' \
    chipnode-x86_64/settings/main.toml >/etc/chipnode/main.toml
chipnode-x86_64/install.sh
assert_node_classifies "once installed, over CURVE"
[[ $(stat -c %U "/proc/$(get_main_pid)") == chipnode ]]
grep -q "^Seccomp:.2" "/proc/$(get_main_pid)/status"
runuser -u chipnode -- chipnode keygen /etc/chipnode/keys --client radar

previous_pid=$(get_main_pid)
systemctl reload $unit
bundle=$(echo /etc/chipnode/bundles/*)
mv "$bundle" original.chipnode
echo damaged >"$bundle"
if systemctl reload $unit; then false; fi
mv original.chipnode "$bundle"
assert_node_classifies "after a reload, and one that failed"
[[ $(get_main_pid) == "$previous_pid" ]]

kill -KILL "$previous_pid"
wait_for_restart "$previous_pid"
assert_node_classifies "after a crash"

previous_pid=$(get_main_pid)
kill -STOP "$previous_pid"
wait_for_restart "$previous_pid"
journalctl -u $unit --grep "Watchdog timeout" >/dev/null
assert_node_classifies "after the watchdog has ended a hang"

cat >/etc/chipnode/local.toml <<SETTINGS
bundles = ["$bundle"]
listen = ["ipc:///run/chipnode/local/chips"]
publish = "ipc:///run/chipnode/local/decisions"
SETTINGS
systemctl start chipnode@local
setpriv --reuid nobody --regid nogroup --groups chipnode \
    timeout 300 chipnode watch --connect ipc:///run/chipnode/local/decisions --status --count 1
systemctl stop chipnode@local
rm /etc/chipnode/local.toml
echo "ok: a member of the group connects to an ipc socket"

for name in alerts console fuse; do
    printf 'connect = ["tcp://127.0.0.1:6556"]\nkeys = "keys"\n' >/etc/chipnode/$name.toml
done
echo 'webhook = ["http://127.0.0.1:6557/"]' >>/etc/chipnode/alerts.toml
printf 'model = "%s"\nsources = ["tcp://127.0.0.1:6558"]\n' "$bundle" >/etc/chipnode/detect-gate.toml
for service in chipnode-{alerts,console,fuse,detect@gate}; do
    systemctl start "$service"
    grep -q "^Seccomp:.2" "/proc/$(systemctl show --value --property MainPID "$service")/status"
    systemctl stop "$service"
    echo "ok: $service reports readiness in its sandbox"
done

find /etc/chipnode -type f -exec sha256sum {} + >config.sha256
recordings=(/var/lib/chipnode/main/*.mcap)
previous_release=$(readlink /opt/chipnode/current)
chipnode-x86_64/install.sh
[[ $(readlink /opt/chipnode/current) != "$previous_release" ]]
sha256sum --check --quiet config.sha256
ls "${recordings[@]}" >/dev/null
assert_node_classifies "after an upgrade, which kept settings, keys and recordings"

previous_release=$(readlink /opt/chipnode/current)
sed -i 's/--config/--gone/' chipnode-x86_64/chipnode@.service
(cd chipnode-x86_64 && sed -i '/chipnode@/d' SHA256SUMS && sha256sum chipnode@.service >>SHA256SUMS)
if chipnode-x86_64/install.sh; then false; fi
[[ $(readlink /opt/chipnode/current) == "$previous_release" ]]
assert_node_classifies "after an upgrade that failed"
touch rebooted
