name: outsan check
description: Find in seconds what would crash a transformers training run hours in
branding:
  icon: check-circle
  color: green

inputs:
  target:
    description: A training script, a model type, a model's folder or a Hub id
    required: true
  arguments:
    description: The script's arguments, one a line. No shell reads them
    default: ""
  ignore:
    description: Codes to leave out, separated by spaces or lines
    default: ""
  strict:
    description: Fail on warnings too (true or false)
    default: "false"
  trust-remote-code:
    description: Let a model's own code run (true or false)
    default: "false"
  python:
    description: The interpreter that has torch and the script's other dependencies
    default: python

runs:
  using: composite
  steps:
    # outsan runs from the action's own checkout, so the job's environment stays exactly as it was built.
    # Inputs arrive as variables, and are never part of the script's text.
    - shell: bash
      env:
        OUTSAN_TARGET: ${{ inputs.target }}
        OUTSAN_ARGUMENTS: ${{ inputs.arguments }}
        OUTSAN_IGNORE: ${{ inputs.ignore }}
        OUTSAN_STRICT: ${{ inputs.strict }}
        OUTSAN_TRUST_REMOTE_CODE: ${{ inputs.trust-remote-code }}
        OUTSAN_PYTHON: ${{ inputs.python }}
      run: |
        command=("$OUTSAN_PYTHON" -m outsan check "$OUTSAN_TARGET" --format=github)
        switch() {
          case "$2" in
            true) command+=("--$1") ;;
            false) ;;
            *) echo "::error::The input $1 must be true or false." && exit 2 ;;
          esac
        }
        switch strict "$OUTSAN_STRICT"
        switch trust-remote-code "$OUTSAN_TRUST_REMOTE_CODE"
        set -o noglob
        for code in $OUTSAN_IGNORE; do command+=("--ignore=$code"); done
        command+=(--)
        while IFS= read -r line; do
          if [[ -n "$line" ]]; then command+=("$line"); fi
        done <<< "$OUTSAN_ARGUMENTS"
        PYTHONPATH="$GITHUB_ACTION_PATH/src${PYTHONPATH:+:$PYTHONPATH}" "${command[@]}"
