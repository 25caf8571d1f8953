# The gate on four runners. Make `gate` the required check: only the merge sees a shard that is missing.
name: graphparity

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  shard:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    env:
      SHARD: ${{ matrix.shard }}
      SHARDS: ${{ strategy.job-total }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install -r requirements.txt
      - run: graphparity gate --shard "$SHARD/$SHARDS" --json "shards/$SHARD.json"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: shards/
          overwrite: true

  gate:
    needs: shard
    if: ${{ always() }} # GitHub counts a skipped job as a pass
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install -r requirements.txt
      - uses: actions/download-artifact@v7
        with:
          pattern: shard-*
          path: shards/
          merge-multiple: true
      - run: graphparity merge shards/*.json --json parity/gate.json --junit parity/gate.xml --html parity/gate.html
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: graphparity
          path: parity/
          overwrite: true
