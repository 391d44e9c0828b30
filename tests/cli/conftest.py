import os
import textwrap

import pytest

from tests import forking

PREAMBLE = """\
import sys
import outsan, transformers
from tests.gate.toys import Tagger, examples, similarities, trainer_for
"""


@pytest.fixture
def script(tmp_path, monkeypatch, request):
    """Writes train.py into the working directory. The body starts at line 4."""
    forking.install(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=os.pathsep)

    def write(body, preamble=PREAMBLE):
        (tmp_path / "train.py").write_text(preamble + textwrap.dedent(body).lstrip("\n"))
        return "train.py"

    return write
