# Runs your own project's tests on several releases of transformers. Copy github_matrix.py to your repository too.
name: Tests
on: [pull_request]

jobs:
  releases:
    runs-on: ubuntu-latest
    outputs:
      releases: ${{ steps.list.outputs.releases }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/checkout@v5
        with:
          repository: OWNER/outsan # The account that hosts outsan.
          path: outsan
      - run: pip install --no-deps ./outsan
      - id: list
        run: python github_matrix.py >> "$GITHUB_OUTPUT"

  tests:
    name: transformers ${{ matrix.release.version }}
    needs: releases
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        release: ${{ fromJSON(needs.releases.outputs.releases) }}
    steps:
      - uses: actions/checkout@v5
      # Through a variable, as a pin may contain "<".
      - run: pip install . pytest $PINS
        env:
          PINS: ${{ matrix.release.pins }}
      - run: pytest
