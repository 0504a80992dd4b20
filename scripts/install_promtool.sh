#!/bin/sh
# Makes sure that promtool is on PATH. Debian's package is only unpacked, since installing it would
# also start a Prometheus server.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }

from_apt() (
    target=$PWD/.tools/bin
    scratch=$(mktemp -d) && trap 'rm -rf "$scratch"' EXIT && cd "$scratch" || exit 1
    [ "$(id -u)" != 0 ] || apt-get update -qq
    { apt-get download -qq promtool || apt-get download -qq prometheus; } 2>/dev/null &&
        dpkg --extract ./*.deb . && install -D usr/bin/promtool "$target/promtool"
)

has promtool ||
    { has apt-get && from_apt; } ||
    { has brew && brew install prometheus; } ||
    { echo "Install promtool, which comes with Prometheus, then run this again." >&2 && exit 1; }
