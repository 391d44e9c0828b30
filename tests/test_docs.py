"""Runs the Python blocks of the manual. The blocks of one page run in order, in one namespace."""

import inspect
import re
from pathlib import Path

import pytest
import transformers

from outsan.versions.releases import RELEASES
from tests.test_interface import PUBLIC

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.mark.skipif(
    transformers.__version__ != RELEASES[-1].transformers,
    reason="the manual is written for the newest transformers",
)
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_python_blocks(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": __name__}
    for block in BLOCK.finditer(text):
        # Blank lines in front make a traceback show the line's number in the page.
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], page, "exec"), names)
    for name, test in names.items():
        if name.startswith("test_"):
            is_property = getattr(test, "is_hypothesis_test", False)
            test(*([] if is_property else map(request.getfixturevalue, inspect.signature(test).parameters)))


def test_the_reference_has_every_public_name():
    documented = set(re.findall(r"^::: (\S+)$", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE))
    assert all(any(f"{name}.".startswith(f"{entry}.") for entry in documented) for name in PUBLIC)
