name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    container:
      image: python:3.11-bookworm
      # The system tests make network namespaces, mount a FUSE file system and start Slurm.
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - name: Install micromamba
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run
