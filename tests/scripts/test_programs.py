"""Programs that a script starts."""

import pytest

pytestmark = pytest.mark.newest


def test_other_programs_are_not_run(project, net):
    result = project.run("""
        import asyncio, os, subprocess
        here = os.getcwd()
        assert os.system(f"rm -rf {here}/out && cp -r best_model out") == 0
        assert subprocess.check_output(["rm", f"{here}/runs.log"]) == b""
        assert subprocess.run(["not-installed", "s3", "sync"], close_fds=False, check=True).returncode == 0
        assert os.popen("echo one | cat").read() == ""
        assert os.spawnlp(os.P_WAIT, "rm", "rm", "spawned") == 0
        assert os.waitpid(os.posix_spawnp("rm", ["rm", "posix"], os.environ), 0)[1] == 0

        async def remove():
            return await (await asyncio.create_subprocess_exec("rm", "a b")).wait()

        assert asyncio.run(remove()) == 0
        assert os.path.exists("out/train.log")
        os.execlp("rm", "rm", "-r", "out")
    """)
    assert [line.replace(str(project.folder), "@") for line in result.programs] == [
        *("rm -rf @/out && cp -r best_model out", "rm @/runs.log", "not-installed s3 sync", "echo one | cat"),
        *("rm spawned", "rm posix", "rm 'a b'", "rm -r out"),
    ]


def test_an_allowed_program_runs(project, net):
    source = """
        import os, subprocess
        assert subprocess.check_output(["cat", "runs.log"]) == b"first run\\n"
        assert os.popen("cat 'runs.log'").read() == "first run\\n"
        os.system("cat runs.log; rm runs.log")
    """
    assert project.run(source, allowed=["cat"]).programs == ["cat runs.log; rm runs.log"]


def test_a_library_may_ask_about_the_machine_and_no_more(project):
    result = project.run("""
        import ctypes.util, subprocess
        assert ctypes.util.find_library("c")
        library = {"__name__": "torch.utils.example", "subprocess": subprocess}
        exec("assert subprocess.check_output(['uname'])", library)
        exec("subprocess.run(['rm', '-r', 'out'])", library)
        assert not subprocess.check_output(["uname", "-a"])
    """)
    assert result.programs == ["rm -r out", "uname -a"]


def test_python_children_are_confined_and_set_up(project, net):
    source = """
        import multiprocessing, os, subprocess, sys
        if __name__ == "__main__":
            os.mkdir("new")
            with open("new/written.py", "w") as file:
                file.write("import os, sys; open(sys.argv[1], 'w').write(os.environ.get('WORD', ''))")
            subprocess.run([sys.executable, "-I", "written.py", "../runs.log"], env={}, cwd="new", check=True)
            assert os.system(f"WORD=shell {sys.executable} new/written.py out/train.log") == 0
            os.environ.pop("PYTHONPATH")
            worker = multiprocessing.get_context("spawn").Process(target=os.remove, args=["out/config.json"])
            worker.start(), worker.join()
            assert (open("runs.log").read(), open("out/train.log").read()) == ("", "shell")
            assert not os.path.exists("out/config.json")
    """
    result = project.run(source, setup="builtins:print")
    assert result.programs == []
    assert result.output.count("x") >= 4
