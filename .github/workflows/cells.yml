# One job for each cell of matrix/cells.toml.
name: Cells

on:
  workflow_call:
    inputs:
      session:
        description: A nox session that runs in each cell
        type: string
        required: true
      arguments:
        type: string
        default: ""

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      cells: ${{ steps.read.outputs.cells }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - id: read
        shell: python
        run: |
          import json, os, pathlib, tomllib

          cells = tomllib.loads(pathlib.Path("matrix/cells.toml").read_text())["cells"]
          jobs = [{"name": name, "python": cell.get("python", "3.11")} for name, cell in cells.items()]
          with open(os.environ["GITHUB_OUTPUT"], "a") as output:
              print(f"cells={json.dumps(jobs)}", file=output)

  cell:
    name: ${{ matrix.cell.name }}
    needs: list
    strategy:
      fail-fast: false
      matrix:
        cell: ${{ fromJSON(needs.list.outputs.cells) }}
    uses: ./.github/workflows/nox.yml
    with:
      session: ${{ inputs.session }}(${{ matrix.cell.name }})
      python: ${{ matrix.cell.python }}
      arguments: ${{ inputs.arguments }}
