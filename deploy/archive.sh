#!/usr/bin/env bash
# Packs a built binary with its manual, its completions, the docs and the licences of all that is in it.
set -euo pipefail
binary=${1:?usage: archive.sh BINARY FOLDER}
folder=${2:?usage: archive.sh BINARY FOLDER}
name=$("$binary" --version | tr ' ' -)-$(rustc --print host-tuple)
root=$folder/$name

rm -rf "$root" "$folder"/kvatlas-*.tar.gz*
install -D "$binary" "$root/bin/kvatlas"
"$binary" manual "$root/share/man/man1"
complete_for() { "$binary" completions "$1" | install -D -m 644 /dev/stdin "$root/share/$2"; }
complete_for bash bash-completion/completions/kvatlas
complete_for zsh zsh/site-functions/_kvatlas
complete_for fish fish/vendor_completions.d/kvatlas.fish

docs=$root/share/doc/kvatlas
mkdir -p "$docs"
cp -r README.md CONTRIBUTING.md LICENSE docs deploy "$docs"
install -D -m 644 fixtures/README.md "$docs/fixtures/README.md"
deploy/licences.sh kvatlas >"$docs/THIRD-PARTY"

cd "$folder"
tar --create --gzip --owner=0 --group=0 --sort=name --file "$name.tar.gz" "$name"
sha256sum "$name.tar.gz" | tee "$name.tar.gz.sha256"
