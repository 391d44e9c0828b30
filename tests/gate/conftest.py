import sys

import pytest

from outsan.gate.sandbox import kernel, landlock
from tests import forking
from tests.gate.projects import Project


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder that holds the results of an earlier run. Scripts are forked, and unguarded."""
    if sys.platform == "win32":
        pytest.skip("cannot confine a script")
    project = Project(tmp_path / "project")
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(kernel, "is_supported", lambda: False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    forking.install(monkeypatch)
    return project


@pytest.fixture(params=[None, "Landlock"], ids=["alone", "landlock"])
def net(request, project, monkeypatch, is_supported=kernel.is_supported):
    """Runs a test without and with the kernel's guard. Given "seccomp", it has that of an older kernel."""
    if request.param:
        if not landlock.is_available():
            pytest.skip("needs Landlock")
        monkeypatch.setattr(kernel, "is_supported", is_supported)
    if request.param == "seccomp":
        monkeypatch.setattr(landlock, "is_available", lambda: False)
    return request.param


guarded = pytest.mark.parametrize("net", ["Landlock", "seccomp"], indirect=True)
