import sys

import pytest

from outsan.scripts.confinement import nets
from tests import forking
from tests.scripts.projects import Project


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder that holds the results of an earlier run. Scripts are forked, with no second net."""
    if sys.platform == "win32":
        pytest.skip("cannot confine a script")
    project = Project(tmp_path / "project")
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(nets, "landlock_folder", lambda: None)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    forking.install(monkeypatch)
    return project


@pytest.fixture(params=[None, "Landlock"], ids=["alone", "landlock"])
def net(request, project, monkeypatch, find=nets.landlock_folder):
    """Runs a test without and with the second net."""
    if request.param:
        if not find():
            pytest.skip("needs Landlock")
        monkeypatch.setattr(nets, "landlock_folder", find)
    return request.param
