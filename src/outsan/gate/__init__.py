"""Finding before a run what would kill it, or leave it with a wrong model.

Data goes one way. `launch` starts a command in a `sandbox`, with `on_cpu` in place of GPUs. There the
`drivers` take each of its `jobs` through the measurements of `checks`, which record facts in a `journal`.
The rules of `checks` turn those into findings, and `report` gives the verdict.
"""
