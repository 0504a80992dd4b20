#!/bin/sh
# Makes sure that a program which the tests or the benchmark run is on PATH.
# Usage: [APT_PACKAGE=NAME] install_program.sh PROGRAM [HOMEBREW_FORMULA [CONDA_PACKAGE]]
set -eu

program=$1
apt_package=${APT_PACKAGE:-$program}
conda_package=${3:-$program}
has() { command -v "$1" >/dev/null 2>&1; }

from_apt() {
    "$@" apt-get update -qq &&
        "$@" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$apt_package" 2>/dev/null
}

# Each in an environment of its own, since some packages claim the same files.
from_conda() {
    micromamba create -y -q -p "$PWD/.tools/$program" -c conda-forge "$conda_package" &&
        mkdir -p .tools/bin &&
        ln -sf "../$program/bin/$program" .tools/bin/
}

has "$program" ||
    { has apt-get && [ "$(id -u)" = 0 ] && from_apt; } ||
    { has micromamba && from_conda; } ||
    { has apt-get && has sudo && from_apt sudo; } ||
    { has brew && brew install "${2:-$program}"; } ||
    { echo "Install $program with your package manager, then run this again." >&2 && exit 1; }
