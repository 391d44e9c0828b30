"""What a user on Windows gets. Elsewhere, the modules that it lacks are hidden."""

import subprocess
import sys

import pytest

SOURCE = """
import multiprocessing.sharedctypes, pytest, sys, torch

sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios", "_posixsubprocess"]))
import outsan
from outsan.cli import main

assert callable(outsan.check)
with pytest.raises(outsan.OutsanError, match="WSL"):
    outsan.rehearse(print)
sys.exit(main(["rehearse", "train.py"]))
"""


@pytest.mark.newest
def test_the_gate_can_be_imported_and_a_rehearsal_names_the_cure(tmp_path):
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    result = subprocess.run([sys.executable, "-c", SOURCE], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "under WSL" in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "ran").exists()
