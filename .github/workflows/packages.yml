name: Packages

on:
  push:
    tags: ["*"]

permissions:
  contents: read

jobs:
  packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # Debian 12 has the oldest libfabric that we support, so what is built here runs on all.
    container: rust:1-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: scripts/dev wheel
      - run: scripts/dev deb
      - run: scripts/dev dist
      - uses: actions/upload-artifact@v4
        with:
          name: fabwire-${{ github.ref_name }}
          path: target/dist/
          if-no-files-found: error
