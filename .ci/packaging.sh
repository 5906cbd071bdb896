#!/usr/bin/env bash
# Checks that a built wheel and a git install of HEAD each work outside the checkout. Run `make setup` first.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$(cd "$root" && cd "${VENV:-.venv}" && pwd)/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export PIP_DISABLE_PIP_VERSION_CHECK=1

packages_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# Borrow the dependencies, torch above all, but nothing that would let the editable install stand in for the real one.
mkdir borrowed
find "$(packages_of "$python")" -mindepth 1 -maxdepth 1 ! -iname '*softfuse*' -exec ln -s {} borrowed/ \;

# check NAME REQUIREMENT
check() {
    "$python" -m venv --without-pip "$1"
    echo "$work/borrowed" >"$(packages_of "$1/bin/python")/borrowed.pth"
    "$1/bin/python" -m pip install -q "$2"
    SOFTFUSE_CACHE_DIR="$work/$1-cache" "$1/bin/python" -I "$root/.ci/installed.py"
    echo "packaging: the $1 install works"
}

# From a clone, since leftovers of earlier builds in the checkout could hide a file that the wheel lacks.
git clone -q "$root" clone
"$python" -m pip wheel -q --no-deps --wheel-dir dist ./clone
rm -rf clone
check wheel dist/softfuse-*.whl
check git "git+file://$root"
