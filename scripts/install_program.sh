#!/bin/sh
# Makes sure that a program which the tests or the benchmark run is on PATH.
# Usage: install_program.sh PROGRAM [HOMEBREW_FORMULA]
set -eu

program=$1
has() { command -v "$1" >/dev/null 2>&1; }

from_conda() {
    if [ -d .tools/conda-meta ]; then action=install; else action=create; fi
    micromamba "$action" -y -q -p "$PWD/.tools" -c conda-forge "$program"
}

if has "$program"; then
    exit 0
elif has apt-get && [ "$(id -u)" = 0 ]; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$program"
elif has micromamba && from_conda; then
    exit 0
elif has apt-get && has sudo; then
    sudo apt-get update -qq
    sudo apt-get install -y -qq "$program"
elif has brew; then
    brew install "${2:-$program}"
else
    echo "Install $program with your package manager, then run this again." >&2
    exit 1
fi
