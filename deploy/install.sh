#!/bin/sh
# Installs or upgrades chipnode from the kit that contains this file. It needs no network.
#
# Each release has its own directory, and `current` is a symlink to one of them. The symlink is switched only after
# the new release is fully installed and has loaded its bundles. It is rolled back if a service fails to restart.
set -eu
umask 022
# pip fails without a home, as under some provisioning tools. onnxruntime sends telemetry by default.
export HOME="${HOME:-/nonexistent}" ORT_DISABLE_TELEMETRY=1

usage="usage: [PYTHON=PATH] install.sh [--root DIR]; with --root, all files go under DIR, and no user is created"

main() {
    read_options "$@"
    check_kit
    find_python
    trap clean_up EXIT
    trap 'exit 1' HUP INT TERM
    stage_release
    add_user
    add_keys
    switch_release
    add_settings
    # Services cannot write bytecode, so they would compile at every start. This is slow, so it runs after the switch.
    "$release/bin/python" -I -m compileall -qq -j 0 "$release/lib" || true
    start_services
    echo "Installed chipnode $("$release/bin/chipnode" --version). Its settings are in $config_directory."
}

exit_with_error() {
    echo "install.sh: error: $*" >&2
    exit 1
}

# Runs a command and captures its output. On failure, sets $output to the last line and returns 1.
run_quietly() {
    output=$("$@" 2>&1) && return
    output=$(printf '%s\n' "$output" | tail -n 1)
    return 1
}

read_options() {
    case "$#:${1-}" in
    0:) root= && { [ "$(id -u)" = 0 ] || exit_with_error "only root can install; run it with sudo"; } ;;
    2:--root) mkdir -p -- "$2" && root=$(realpath -- "$2") ;;
    1:-h | 1:--help) echo "$usage" && exit ;;
    *) exit_with_error "$usage" ;;
    esac
    install_directory=$root/opt/chipnode
    config_directory=$root/etc/chipnode
    previous_release=$(readlink -e "$install_directory/current" || true)
    release=
    running_units=
    cd "$(dirname "$(realpath -- "$0")")"
}

check_kit() {
    [ -f SHA256SUMS ] || exit_with_error "this is not a kit; build one with \`chipnode kit\`, and run the copy in it"
    output=$(sha256sum --check --quiet --strict SHA256SUMS 2>&1) ||
        exit_with_error "the kit is damaged ($(printf '%s\n' "$output" | head -n 1)); copy and unpack it again"
    [ "$(find bundles settings wheels ./*.d -type f | wc -l)" = "$(grep -c / SHA256SUMS)" ] ||
        exit_with_error "the kit has files that SHA256SUMS does not list; unpack it in an empty directory"
    read -r arch python_versions <target
    [ "$arch" = "$(uname -m)" ] ||
        exit_with_error "this kit is for $arch; build one with \`chipnode kit --arch $(uname -m)\`"
}

find_python() {
    detected_version=
    for version in $python_versions; do
        for python in "${PYTHON:-python$version}" "${PYTHON:-python3}"; do
            detected_version=$("$python" -I -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null) || true
            [ "$detected_version" != "$version" ] || { check_python_prefix && return; }
        done
    done
    exit_with_error "this kit is for Python $python_versions and this host has ${detected_version:-none};" \
        "install it, and set PYTHON to its path"
}

# The units set ProtectHome=yes, which hides the default install directories of pyenv and uv from the services.
check_python_prefix() {
    [ -z "$root" ] || return 0
    prefix=$("$python" -I -c 'import os, sys; print(os.path.realpath(sys.base_prefix))')
    case $prefix in
    /home/* | /root/* | /run/user/*)
        exit_with_error "the services cannot read the Python in $prefix;" \
            "install it under /opt or /usr, and set PYTHON to its path"
        ;;
    esac
}

stage_release() {
    mkdir -p "$install_directory/releases"
    release=$(realpath "$(mktemp -d "$install_directory/releases/$(date +%Y%m%d)-XXXX")")
    chmod 755 "$release"
    echo "Installing in $release"
    # pip runs directly from its wheel: Debian's Python does not include it, and the node does not need it.
    {
        run_quietly "$python" -I -m venv --without-pip "$release" &&
            run_quietly env PIP_CONFIG_FILE=/dev/null "$release/bin/python" -I "$(echo wheels/pip-*.whl)/pip" --isolated \
                install --no-index --no-cache-dir --no-compile --find-links wheels "$(echo wheels/chipnode-*.whl)[mqtt]"
    } || exit_with_error "the wheels did not install ($output); nothing has changed"

    # Existing config files may refer to a bundle that is not in this kit.
    mkdir "$release/bundles"
    [ -z "$previous_release" ] || cp -R "$previous_release/bundles/." "$release/bundles"
    cp -R --remove-destination bundles chipnode*.service* "$release"
    chmod -R a+rX "$release/bundles" "$release"/chipnode*.service*
    load_script='import sys, chipnode.cli.commands.serve; chipnode.Recognizer.load(sys.argv[1])'
    for bundle in bundles/*; do
        run_quietly "$release/bin/python" -I -c "$load_script" "$bundle" ||
            exit_with_error "the new release cannot serve $bundle ($output); nothing has changed"
    done
}

add_user() {
    if [ -z "$root" ] && ! id chipnode >/dev/null 2>&1; then
        useradd --system --user-group --home-dir /nonexistent --shell /usr/sbin/nologin chipnode
    fi
}

# Existing keys and config files are never modified.
add_keys() {
    mkdir -p "$config_directory"
    [ -e "$config_directory/bundles" ] || ln -sfn ../../opt/chipnode/current/bundles "$config_directory/bundles"
    if [ ! -e "$config_directory/keys" ]; then
        "$release/bin/chipnode" keygen "$config_directory/keys" >/dev/null
        [ -n "$root" ] || chown -R chipnode: "$config_directory/keys"
    fi
}

add_settings() {
    added_units=
    had_settings=$(find "$config_directory/" -maxdepth 1 -name '*.toml')
    for file in settings/*.toml; do
        [ ! -e "$config_directory/${file##*/}" ] || continue
        case $(get_unit_name "$file") in
        # An additional node could conflict with the ports of the host's existing nodes.
        chipnode@*) if [ -z "$had_settings" ]; then install -m 644 "$file" "$config_directory"; else continue; fi ;;
        # These may contain a camera or broker password.
        *) install -m 640 "$file" "$config_directory" &&
            { [ -n "$root" ] || chgrp chipnode "$config_directory/${file##*/}"; } ;;
        esac
        added_units="$added_units $(get_unit_name "$file")"
    done
    for bundle in bundles/*; do
        grep -qF -- "$bundle" "$config_directory"/*.toml ||
            echo "No settings serve $bundle yet; add it to \`bundles\` in $config_directory"
    done
}

switch_release() {
    for unit in $(list_units); do
        if systemctl is-active --quiet "$unit"; then running_units="$running_units $unit"; fi
    done
    activate_release "$release"
    for unit in $running_units; do
        run_quietly systemctl restart "$unit" ||
            exit_with_error "$unit did not start on the new release, so the upgrade was rolled back;" \
                "see: journalctl -u $unit"
    done
    trap - EXIT
    # The previous release is kept, because a process that is not a service may still be running from it.
    find "$install_directory/releases" -mindepth 1 -maxdepth 1 \
        ! -name "${release##*/}" ! -name "${previous_release##*/}" -exec rm -rf {} +
}

# A first install starts every service. An upgrade starts only the services that it added.
start_services() {
    [ -n "$previous_release" ] || added_units=$(list_units)
    if ! has_systemd; then
        echo "systemd is not running, so no service was started."
        return
    fi
    failed_unit=
    for unit in $added_units; do
        if run_quietly systemctl enable --now "$unit"; then echo "Started $unit"; else failed_unit=$unit; fi
    done
    [ -z "$failed_unit" ] ||
        exit_with_error "chipnode is installed, but $failed_unit did not start; see: journalctl -u $failed_unit"
}

activate_release() {
    # Sync first, so that after a power loss the symlink never points to unwritten files.
    sync -f "$1"
    ln -sfn "releases/${1##*/}" "$install_directory/next"
    mv -T "$install_directory/next" "$install_directory/current"
    mkdir -p "$root/etc/systemd/system" "$root/usr/local/bin"
    cp -R --remove-destination "$1"/chipnode*.service* "$root/etc/systemd/system"
    ln -sfn "$install_directory/current/bin/chipnode" "$root/usr/local/bin/chipnode"
    ! has_systemd || systemctl daemon-reload
}

# Rolls back an install that failed or was interrupted.
clean_up() {
    set +e
    if [ "$(readlink -e "$install_directory/current")" = "$release" ] && [ -n "$previous_release" ]; then
        activate_release "$previous_release"
        for unit in $running_units; do systemctl restart "$unit"; done
    fi
    [ "$(readlink -e "$install_directory/current")" = "$release" ] || rm -rf "$release"
}

# Prints one unit name per config file, or nothing if systemd is not running.
list_units() {
    has_systemd || return 0
    for file in "$config_directory"/*.toml; do
        [ ! -e "$file" ] || get_unit_name "$file"
    done
}

get_unit_name() {
    name=$(basename "$1" .toml)
    if grep -aqiE '^[^#=[:alnum:]]*\[ *serve *\]' "$1"; then echo "chipnode-site@$name.service" && return; fi
    case $name in
    alerts | console | fuse) echo "chipnode-$name.service" ;;
    detect-*) echo "chipnode-detect@${name#detect-}.service" ;;
    *) echo "chipnode@$name.service" ;;
    esac
}

has_systemd() {
    [ -d "$root/run/systemd/system" ]
}

main "$@"
