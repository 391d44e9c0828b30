"""New environments in which outsan is installed as a user would install it."""

import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def run(*command, cwd, status=0, **variables):
    # The checkout must not be importable. Bytecode is kept, because transformers is slow to compile.
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, text=True, capture_output=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


class Environment:
    """A virtual environment with `requirements`. It shares this one's torch, which can be gigabytes."""

    def __init__(self, folder, *requirements):
        self.folder = folder
        run("uv", "venv", "--python", sys.executable, "venv", cwd=folder)
        [self.packages] = folder.glob("venv/lib/*/site-packages")
        (self.packages / "shared-torch.pth").write_text(f"{Path(torch.__file__).parent.parent}\n")
        (folder / "excludes.txt").write_text("torch\n")
        run(
            "uv",
            "pip",
            "install",
            "--python",
            "venv",
            "--excludes",
            "excludes.txt",
            *requirements,
            cwd=folder,
        )

    def run(self, *command, cwd=None, **options):
        """Run a command that can find only this environment's programs and the system's."""
        path = os.pathsep.join([str(self.folder / "venv" / "bin"), os.defpath])
        on_the_cpu = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
        return run(*command, cwd=cwd or self.folder, PATH=path, **on_the_cpu, **options)
