"""Runs the Python blocks of the manual. The blocks of one page run in order, in one namespace."""

import inspect
import re

import pytest
import transformers

from outsan.gate.checks.topics import CODES
from outsan.versions.releases import RELEASES
from tests.manual import GUIDES, PAGES, README, ROOT, blocks
from tests.test_interface import PUBLIC


def python_blocks(page):
    """tests/package runs those that are files."""
    return [block for block in blocks(page) if block.language == "python" and not block.file]


@pytest.mark.skipif(
    transformers.__version__ != RELEASES[-1].transformers,
    reason="the manual is written for the newest transformers",
)
@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_python_blocks(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in python_blocks(page):
        # Blank lines in front make a traceback show the line's number in the page.
        exec(compile("\n" * block.lines_before + block.text, page, "exec"), names)
    for name, test in names.items():
        if name.startswith("test_"):
            is_property = getattr(test, "is_hypothesis_test", False)
            test(*([] if is_property else map(request.getfixturevalue, inspect.signature(test).parameters)))


def test_the_reference_has_every_public_name():
    documented = set(re.findall(r"^::: (\S+)$", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE))
    assert all(any(f"{name}.".startswith(f"{entry}.") for entry in documented) for name in PUBLIC)


def test_every_code_has_an_entry_and_is_in_the_index():
    findings, index = ((ROOT / "docs" / name).read_text("utf-8") for name in ("findings.md", "errors.md"))
    assert sorted(re.findall(r"^## (.+)$", findings, re.MULTILINE)) == sorted(CODES)
    assert set(re.findall(r"findings\.md#([\w-]+)", index)) == set(CODES)


def test_the_guides_are_short():
    assert sum(len(page.read_text("utf-8").split()) for page in (README, *GUIDES)) <= 9000


def test_the_guides_have_only_blocks_that_a_test_runs():
    """Python runs here, the action in tests/cli/test_action.py, and the rest in tests/package."""
    kinds = {(page.stem, b.language) for page in (README, *GUIDES) for b in blocks(page) if not b.file}
    assert {each for each in kinds if each[1] not in ("python", "console")} == {
        ("README", "sh"),
        ("gate", "yaml"),
    }
