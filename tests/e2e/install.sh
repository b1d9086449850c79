#!/usr/bin/env bash
# Installs the programs that the end-to-end tests run. Needs micromamba, python3 and Debian's apt.
set -euo pipefail
tools=${1:?usage: install.sh FOLDER}

as_root() {
  if [[ $(id -u) == 0 ]]; then "$@"; else sudo "$@"; fi
}

rm -rf "$tools"
micromamba create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge \
  actionlint=1.7 biome=2.4 buildah=1.43 cargo-deny=0.19 docker-compose=5.5 etcd=3.4 kubernetes-helm=4.2 \
  kubernetes-server=1.34 netavark=1.17 nss_wrapper=1.1 shellcheck=0.11 typescript=5.9 valkey-server=9.1

python3 -m venv "$tools/python"
"$tools/python/bin/pip" install --quiet --requirement "$(dirname "$0")/requirements.txt"
# xds-protos overwrites its files with older ones.
"$tools/python/bin/pip" install --quiet --force-reinstall --no-deps opentelemetry-proto==1.46.2

# conda-forge has neither promtool nor Chromium. Prometheus is only unpacked, since installing starts it.
apt-cache show prometheus >/dev/null 2>&1 || as_root apt-get update --quiet=2
cd "$tools"
apt-get download --quiet=2 prometheus || { as_root apt-get update --quiet=2 && apt-get download --quiet=2 prometheus; }
dpkg --extract prometheus_*.deb debian
cp debian/usr/bin/prom* bin/
if ! command -v "${CHROMIUM:-chromium}" >/dev/null; then
  as_root apt-get update --quiet=2
  as_root apt-get install --yes --quiet=2 --no-install-recommends chromium fonts-liberation >/dev/null
fi
