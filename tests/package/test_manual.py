"""Follows the README and each guide as a new user does: in an empty folder, with outsan installed."""

import re

import pytest

from tests.manual import GUIDES, README, blocks, commands

TEST_COMMAND = "pip install nox uv && nox -s tests\n"
# Those that fail are shown failing.
STATUS = {"python train.py": 1, "outsan rehearse train.py": 1, "outsan matrix": 1}


def transcripts():
    for page in (README, *GUIDES):
        files = {block.file: block.text for block in blocks(README) if block.file}
        for block in blocks(page):
            files = files | {block.file: block.text} if block.file else files
            for command, pattern in commands(block.text) if block.language == "console" else ():
                slow = [pytest.mark.slow] * (page != README or "matrix" in command)
                yield pytest.param(files, command, pattern, id=f"{page.stem}: {command}", marks=slow)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("files", "command", "pattern"), list(transcripts()))
def test_a_transcript(user, tmp_path, tmp_path_factory, files, command, pattern):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    status = next((status for start, status in STATUS.items() if command.startswith(start)), 0)
    # This environment has a link to torch, without its programs.
    command = command.replace(
        "torchrun", "python -m torch.distributed.run --standalone --local-addr 127.0.0.1"
    )
    cache = str(tmp_path_factory.getbasetemp() / "cache")
    done = user.run("sh", "-c", command, cwd=tmp_path, status=status, OUTSAN_CACHE=cache)
    assert re.search(pattern, done.stdout + done.stderr), done.stdout + done.stderr


def test_the_install_line_of_the_readme(user, clone):
    install, test = (block.text for block in blocks(README) if block.language == "sh")
    assert test == TEST_COMMAND  # .ci/run runs that one.
    # pip only resolves here. Otherwise it would replace the outsan that is being tested.
    pip, example = install.strip().split(" && ")
    done = user.run("sh", "-c", f"{pip} --dry-run --quiet && {example}", cwd=clone)
    assert "After outsan.patch" in done.stdout
