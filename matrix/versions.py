"""Prove which versions an environment imports: `python -m matrix.versions torch==2.2.0 python==3.10`."""

import importlib
import platform
import sys


def imported(package):
    if package == "python":
        return platform.python_version()
    return importlib.import_module(package).__version__.partition("+")[0]


def expect(pins):
    for pin in pins:
        package, _, wanted = pin.partition("==")
        found = imported(package)
        print(package, found)
        if not f"{found}.".startswith(f"{wanted}."):
            sys.exit(f"The cell asks for {package} {wanted}, but imported {found}.")


if __name__ == "__main__":
    expect(sys.argv[1:])
