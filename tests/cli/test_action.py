"""The step of action.yml, run in bash as GitHub runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


@pytest.fixture
def action(script):
    definition = yaml.safe_load((ROOT / "action.yml").read_text())
    (step,) = definition["runs"]["steps"]
    assert "${{" not in step["run"]

    def run(**given):
        inputs = {name: spec.get("default") for name, spec in definition["inputs"].items()}
        inputs |= {"python": sys.executable, **given}
        expressions = {f"${{{{ inputs.{name} }}}}": value for name, value in inputs.items()}
        env = {name: expressions[expression] for name, expression in step["env"].items()}
        env |= {"GITHUB_ACTION_PATH": str(ROOT)}
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

    return run


def test_inputs_reach_the_script_as_typed(script, action):
    arguments = ["--name", "two words", "$(touch expanded); *", '"']
    name = script("import json, sys; open('seen', 'w').write(json.dumps(sys.argv[1:]))", preamble="")
    done = action(
        target=name, arguments="\n".join(arguments) + "\n", ignore="ddp-buffer\neval-memory", strict="true"
    )
    assert json.loads(Path("seen").read_text()) == arguments
    assert not Path("expanded").exists()
    assert done.returncode == 2  # The script makes no trainer.


def test_a_switch_is_true_or_false(action):
    done = action(target="llama", strict="yes")
    assert (done.returncode, done.stdout) == (2, "::error::The input strict must be true or false.\n")
