import re
import shutil

import pytest

from tests.package.environments import ROOT, Environment, run


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A git repository with the files of the working tree, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("clone")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "Snapshot"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def install(tmp_path_factory, clone):
    """`install(source, extra)` gives an environment with outsan from "wheel" or "git", built only once."""
    dist = tmp_path_factory.mktemp("dist")
    run("uv", "build", "--out-dir", dist, cwd=clone)  # This builds the wheel from the source distribution.
    urls = {"wheel": next(dist.glob("*.whl")).as_uri(), "git": f"git+{clone.as_uri()}"}
    environments = {}

    def environment(source, extra=""):
        if (source, extra) not in environments:
            folder = tmp_path_factory.mktemp(f"{source}-{extra}")
            environments[source, extra] = Environment(folder, "pip", f"outsan[{extra}] @ {urls[source]}")
        return environments[source, extra]

    return environment


# .ci/run tries only the wheel, and checks that a git URL installs the same files and requirements.
@pytest.fixture(params=["wheel", pytest.param("git", marks=pytest.mark.slow)])
def user(request, install):
    """An environment with only the extra that the README installs."""
    [extra] = re.findall(r'pip install "\.\[(.+?)\]"', (ROOT / "README.md").read_text(encoding="utf-8"))
    return install(request.param, extra)
