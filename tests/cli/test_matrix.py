import json
import subprocess
import sys

import pytest
import transformers

from outsan.cli import main

pytestmark = pytest.mark.newest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no script"),
        (["llama", "--", "--epochs"], "are for a script"),
        (["llama", "--transformers", "4.5"], "too old"),
        (["llama", "--python", "no/such/python"], "neither an interpreter"),
        (["llama", "--python", sys.executable, "--with", "peft"], "installs nothing"),
        (["llama", "--timeout", "0"], "positive number"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(arguments, message, capsys):
    with pytest.raises(SystemExit) as exit:
        main(["matrix", *arguments])
    assert exit.value.code == 2
    assert message in capsys.readouterr().err


def test_a_version_is_the_same_as_itself_and_the_command_does_not_import_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from outsan.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "matrix", "llama", "--python", sys.executable, "--format=json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = [
        (each["transformers"], each["verdict"], each["compared"])
        for each in json.loads(done.stdout)["environments"]
    ]
    assert found == 2 * [
        (transformers.__version__, "same", ["weights", "outputs", "gradients", "greedy tokens"])
    ]
    assert not list(tmp_path.iterdir())
