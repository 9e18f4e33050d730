name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make check

  test:
    name: ${{ matrix.target }}
    needs: check
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-nccl]
    # Both targets run scripts/get-tools, which installs Debian's packages with apt-get and conda-forge's with micromamba.
    container:
      image: python:3.11-bookworm
      # The tests make network namespaces and read other processes' memory. They also need an init that reaps orphans,
      # and more than Docker's 64 MB of /dev/shm for DataLoader workers.
      options: --privileged --init --shm-size=2g
    env:
      PIP_NO_CACHE_DIR: "1" # torch's CUDA build takes much of a runner's disk
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make ${{ matrix.target }}
