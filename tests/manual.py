"""The code blocks of the manual's pages."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
GUIDES = [
    ROOT / "docs" / f"{name}.md" for name in ("evaluate", "predictions", "gate", "versions", "libraries")
]
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


class Block(NamedTuple):
    language: str
    text: str
    lines_before: int

    @property
    def file(self):
        """The name of the file that the reader is to save it as, if its first line is a comment with one."""
        return (name := re.match(r"# (\w+\.\w+)\n", self.text)) and name[1]


def blocks(page):
    text = page.read_text(encoding="utf-8")
    found = re.finditer(r"^```(.*)\n((?s:.*?))^```$", text, re.MULTILINE)
    return [Block(each[1], each[2], text.count("\n", 0, each.start(2))) for each in found]


def commands(transcript):
    """Each command of a console block, with a pattern for what it prints. `...` stands for any text."""
    for part in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]:
        command, _, printed = part.partition("\n")
        yield command, "(?s:.*)".join(re.escape(piece.strip()) for piece in printed.split("..."))
