# Runs the same make targets as .ci/run. Each target installs its own Python packages.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        target: [lint, site, test, test-slow]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: setup.cfg

      - name: Install g++ and ffmpeg
        if: startsWith(matrix.target, 'test')
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends g++ ffmpeg

      # The runner's image has conda, which stands in for the micromamba of .ci/run.
      - name: Install SeaweedFS
        if: startsWith(matrix.target, 'test')
        run: |
          "$CONDA/bin/conda" create -q -y -p "$RUNNER_TEMP/seaweedfs" \
            --override-channels -c conda-forge seaweedfs
          echo "$RUNNER_TEMP/seaweedfs/bin" >> "$GITHUB_PATH"

      - run: make ${{ matrix.target }}
