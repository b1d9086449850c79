name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      # Ubuntu's own Chromium is a snap.
      CHROMIUM: google-chrome
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: make test e2e

  dist:
    if: startsWith(github.ref, 'refs/tags/')
    needs: test
    # An older glibc, so that the archive and the wheel run on more systems.
    runs-on: ubuntu-22.04
    timeout-minutes: 90
    env:
      CHROMIUM: google-chrome
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: make test-dist
      - uses: actions/upload-artifact@v4
        with:
          name: kvatlas
          path: |
            target/dist/*.tar.gz*
            target/dist/*.whl
