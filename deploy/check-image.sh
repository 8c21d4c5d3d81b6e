#!/usr/bin/env bash
# Checks the container image and the compose files without a container engine: see check_image.py.
# Usage: check-image.sh [BUNDLE]; without BUNDLE, it trains one on simulated chips.
# It needs root, micromamba, and Debian's debootstrap, iproute2 and prometheus.
set -euo pipefail
deploy_directory=$(dirname "$(realpath "$0")")
suite=$(sed -n 's/^FROM python:.*-slim-\([a-z]*\).*/\1/p' "$deploy_directory/Dockerfile")
# This root replaces the base image, which is Debian with Python and CA certificates.
root=$("$deploy_directory/debian-root.sh" "$suite" "$suite" --include=ca-certificates)

# All mounts and processes are removed when these namespaces exit.
exec unshare --mount --pid --fork --kill-child --mount-proc python "$deploy_directory/check_image.py" "$root" "$@"
