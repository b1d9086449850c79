#!/usr/bin/env bash
# Installs what users install, outside the checkout. Arguments name the ways: archive, wheel, cargo-git, pip-git.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
away=$(mktemp -d)
trap 'rm -rf "$away"' EXIT
cd "$away"

# The package's own tests then take it from that environment, and all else from the tools'.
try_package() {
  python3 -m venv --clear fresh
  fresh/bin/pip install --quiet "$1"
  fresh/bin/kvatlas demo --once
  (cd "$root/tests/e2e" && PYTHONPATH=$(echo "$away"/fresh/lib/*/site-packages) pytest test_python.py test_litellm.py)
}

[[ $# -gt 0 ]] || set -- archive wheel cargo-git pip-git
for way in "$@"; do
  case $way in
  archive) tar -xf "$root"/target/dist/*.tar.gz --strip-components=1; bin/kvatlas demo --once ;;
  wheel) try_package "$root"/target/dist/*.whl ;;
  cargo-git) cargo install --locked --git "file://$root" --root cargo kvatlas; cargo/bin/kvatlas demo --once ;;
  pip-git) try_package "git+file://$root" ;;
  *) echo "there is no way $way" >&2 && exit 2 ;;
  esac
done
