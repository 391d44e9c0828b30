# Runs one nox session, and keeps its results.
name: Nox

on:
  workflow_call:
    inputs:
      session:
        type: string
        required: true
      python:
        type: string
        default: "3.11"
      os:
        type: string
        default: ubuntu-latest
      markers:
        description: The tests to select, as for pytest's -m
        type: string
        default: not slow
      arguments:
        description: For the session, split at spaces
        type: string
        default: ""

permissions:
  contents: read

jobs:
  nox:
    name: ${{ inputs.session }}
    runs-on: ${{ inputs.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    env:
      PYTHONUTF8: "1"
      PYTEST_ADDOPTS: -m "${{ inputs.markers }}"
      OMP_NUM_THREADS: "1"
      # Optional. An index of CPU builds saves gigabytes of CUDA libraries.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ inputs.python }}
      - run: python -m pip install nox uv
      - if: ${{ inputs.session == 'integrations' }}
        run: sudo apt-get update && sudo apt-get install -y redis-server
      - name: Run the session
        env:
          SESSION: ${{ inputs.session }}
          ARGUMENTS: ${{ inputs.arguments }}
        run: |
          read -ra arguments <<< "$ARGUMENTS"
          nox --error-on-missing-interpreters -s "$SESSION" -- "${arguments[@]}"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results-${{ inputs.session }}-${{ inputs.os }}
          path: build/matrix
          if-no-files-found: ignore
      - uses: actions/upload-artifact@v4
        if: ${{ inputs.session == 'drift' }}
        with:
          name: drift-page
          path: docs/drift.md
