#!/usr/bin/env bash
# Prints the licences of all that is linked into one of our crates.
set -euo pipefail
crate=${1:?usage: licences.sh CRATE}

cargo tree --locked --package "$crate" --edges normal,no-proc-macro --prefix none --format '{p}|{l}' |
  sed 's/ (\*)$//' | grep -v '^kvatlas' | sort -u |
  while IFS='|' read -r package licence; do
    printf '\n======== %s: %s\n\n' "$package" "$licence"
    for sources in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"${package/ v/-}"; do
      find "$sources" -maxdepth 2 -type f -iregex '.*/\(licen[cs]e\|copying\|notice\)[^/]*' -print0 | sort -z | xargs -0r cat
      break
    done
  done
