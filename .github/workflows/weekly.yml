name: Weekly

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sweep:
    uses: ./.github/workflows/cells.yml
    with:
      session: sweep

  releases:
    uses: ./.github/workflows/nox.yml
    with:
      session: releases

  # Every test, the slow ones included, with new random examples.
  slow:
    strategy:
      fail-fast: false
      matrix:
        session: [tests, matrix(4.47), integrations, sharding, package]
    uses: ./.github/workflows/nox.yml
    with:
      session: ${{ matrix.session }}
      markers: ""
      arguments: --hypothesis-profile=fresh

  long:
    strategy:
      fail-fast: false
      matrix:
        session: [drift, soundness, cache_crossing]
    uses: ./.github/workflows/nox.yml
    with:
      session: ${{ matrix.session }}

  upstream:
    uses: ./.github/workflows/nox.yml
    with:
      session: upstream
      arguments: -n auto

  support:
    needs: [sweep, releases]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          pattern: results-*
          path: build/matrix
          merge-multiple: true
      - run: |
          pipx run nox -s support
          cat docs/support.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: support-page
          path: docs/support.md
