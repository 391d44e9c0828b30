"""The names of the libraries that only this environment has."""

import subprocess
import sys


def test_every_name_resolves(request):
    code = "from tests.gate.test_upstream import unresolved; print(unresolved())"
    # In a process of its own, so that the scripts which other tests fork do not inherit all those libraries.
    output = subprocess.check_output([sys.executable, "-c", code], cwd=request.config.rootpath, text=True)
    assert output.splitlines()[-1] == "[]"
