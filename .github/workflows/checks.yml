name: Checks

on:
  pull_request:
  push:
    branches: [main]
  workflow_call:

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    uses: ./.github/workflows/nox.yml
    with:
      session: lint

  cells:
    uses: ./.github/workflows/cells.yml
    with:
      session: matrix
      arguments: -n auto

  others:
    strategy:
      fail-fast: false
      matrix:
        session: [docs, package, integrations, sharding]
    uses: ./.github/workflows/nox.yml
    with:
      session: ${{ matrix.session }}

  systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    uses: ./.github/workflows/nox.yml
    with:
      session: tests
      os: ${{ matrix.os }}
      arguments: -n auto
