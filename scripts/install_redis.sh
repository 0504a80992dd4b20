#!/bin/sh
# Makes sure that redis-server is on PATH, for the tests and the benchmark. They start their own.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }

if has redis-server; then
    exit 0
elif has apt-get && [ "$(id -u)" = 0 ]; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server
elif has micromamba; then
    micromamba create -y -q -p "$PWD/.tools" -c conda-forge redis-server
elif has apt-get && has sudo; then
    sudo apt-get update -qq
    sudo apt-get install -y -qq redis-server
elif has brew; then
    brew install redis
else
    echo "Install redis-server with your package manager, then run this again." >&2
    exit 1
fi
