"""`[tool.outsan]` in pyproject.toml, and the summary of a GitHub job."""

import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from outsan import Finding, Report
from outsan.cli import main, settings
from outsan.gate.report import formats

pytestmark = pytest.mark.newest

SETTINGS = """\
[project]
name = "café"

[tool.outsan]
ignore = ["eval-memory"]
tiny = true
seconds = 0.5
allow-program = ["xargs"]
"""
SCRIPT = """
    import subprocess
    from tests.gate.runs import run_of
    assert subprocess.run(["xargs", "false"]).returncode
    rows = [{"input_ids": [5, 6], "labels": [-100, -100]}] * 4
    run_of("out", train_dataset=rows, eval_dataset=rows, data_collator=None).train()
"""


def report_of(capfd, *words):
    capfd.readouterr()
    try:
        status = main([words[0], "--format=json", *words[1:]])
    except SystemExit as error:
        status = error.code
    return json.loads(capfd.readouterr().out) | {"status": status}


def test_the_command_takes_the_settings_of_a_folder_above(script, capfd, tmp_path, monkeypatch):
    script(SCRIPT)
    assert report_of(capfd, "check", "train.py")["status"] == 2  # The program was not run.
    Path("pyproject.toml").write_text(SETTINGS.replace("eval-memory", "no-learning"), encoding="utf-8")
    (inner := tmp_path / "inner").mkdir()
    (inner / "pyproject.toml").write_text('[project]\ndependencies = ["outsan"]\n')
    monkeypatch.chdir(inner)

    report = report_of(capfd, "check", "../train.py")
    assert "no-learning" not in [each["code"] for each in report["findings"]]
    assert report["notes"][-1].startswith('pyproject.toml sets ignore = ["no-learning"], tiny = true')

    Path("../pyproject.toml").write_text(SETTINGS, encoding="utf-8")
    report = report_of(capfd, "check", "--no-tiny", "--ignore=ddp-buffer", "../train.py")
    assert [each["code"] for each in report["findings"]] == ["no-learning"]
    assert not any("tiny" in note for note in report["notes"])


def test_the_search_ends_at_the_repository(tmp_path):
    (tmp_path / "pyproject.toml").write_text(SETTINGS, encoding="utf-8")
    (tmp_path / "repository" / ".git").mkdir(parents=True)
    assert settings.read(tmp_path / "repository") == {}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_file_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "pyproject.toml").write_text(SETTINGS, encoding=encoding, newline=newline)
    expected = {"ignore": ["eval-memory"], "tiny": True, "seconds": 0.5, "allow-program": ["xargs"]}
    assert settings.read(tmp_path) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[tool.outsan]\nrank = 2", "unknown key 'rank'. Did you mean 'ranks'?"),
        (b"[tool.outsan]\nallowed_programs = []", "Did you mean 'allow-program'?"),
        (b"[tool.outsan]\nTiny = true", "Did you mean 'tiny'?"),
        (b"[tool.outsan]\nignore = ['eval_memory']", "Did you mean 'eval-memory'?"),
        (b"[tool.outsan]\nignore = 'eval-memory'", "Give a list of codes"),
        (b"[tool.outsan]\ntiny = 'false'", "Give true or false"),
        (b"[tool.outsan]\nranks = true", "Give a whole number"),
        (b"[tool.outsan]\nseconds = nan", "Give a number"),
        (b"[tool.outsan]\ntiny = True", "line 2, column 8"),
        (b"[[tool.outsan]]\ntiny = true", "not a table"),
        (SETTINGS.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_wrong_setting_ends_the_command_at_once(script, capfd, content, message):
    Path("pyproject.toml").write_bytes(content)
    report = report_of(capfd, "rehearse", script("raise AssertionError"))
    assert report["status"] == 2
    assert message in report["error"]
    assert "pyproject.toml" in report["error"]


def test_the_jobs_summary_is_added_to(script, monkeypatch, tmp_path):
    (summary := tmp_path / "summary.md").write_text("earlier\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    assert main(["check", "--format=github", "--allow-program=xargs", script(SCRIPT)]) == 1
    assert summary.read_text().startswith("earlier\n## outsan check failed: 1 error, ")
    assert "### error `no-learning`" in summary.read_text()


class Page(HTMLParser):
    def __init__(self, markdown):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(MarkdownIt().enable(["table", "strikethrough"]).render(markdown))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_the_summary():
    text = "# <img src=x> [a](b) **c** ~~d~~ ```` </details> &amp; \\"
    finding = Finding("bad-example", "error", text, text, f"{text}\n```\n<b>", text, 1, example=text)
    page = Page(formats.markdown("outsan", Report((finding,), {"save-step": text}, notes=(text,))))
    assert page.tags == {"h2", "h3", "p", "pre", "code", "details", "summary"}
    assert page.text.count(text) == 7
