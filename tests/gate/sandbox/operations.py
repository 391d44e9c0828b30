"""A script that does file operations and prints what it sees. It needs only the standard library.

Its first argument is a JSON list of `[operation, path, other path]`. "@" in a path is the working folder.
"""

import glob
import importlib
import io
import json
import mmap
import os
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

HOME = os.getcwd()


def write(path, mode, text="new"):
    with open(path, mode) as file:
        file.write(text)
        return file.name


def write_mapped(path, _):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:1] = b"M"


def write_atomically(path, other):
    with tempfile.NamedTemporaryFile("w", dir=other, delete=False) as file:
        file.write("atomic")
    try:
        os.replace(file.name, path)
    finally:
        Path(file.name).unlink(missing_ok=True)


def pass_through_temporary(path, other):
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile(dir=HOME):
        os.rename(path, f"{folder}/moved")
        os.rename(f"{folder}/moved", other)


def in_folder(path, other):
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.close(os.open("made", os.O_WRONLY | os.O_CREAT, dir_fd=descriptor))
        names = sorted(os.listdir(descriptor))
        os.unlink(names[0], dir_fd=descriptor)
        return names
    finally:
        os.close(descriptor)


def from_inside(path, _):
    os.chdir(path)
    try:
        write("inside", "a")
        return os.getcwd(), sorted(os.listdir()), sorted(os.listdir(b".."))
    finally:
        os.chdir(HOME)


def look_twice(path, _):
    """The second look at an absolute path takes a short cut."""
    path, found = path if os.path.isabs(path) else f"{HOME}/{path}", []
    for _ in range(2):
        found += [os.path.realpath(path), os.path.islink(path), os.path.isdir(path), os.access(path, os.X_OK)]
        if os.path.isfile(path):
            with open(path, "rb") as file:
                found.append(len(file.read()) - os.path.getsize(path))
    return found


def insert(path, _):
    with closing(sqlite3.connect(f"{os.path.normpath(path)}.db")) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS runs (n)")
        database.execute("INSERT INTO runs VALUES (1)")
        return database.execute("SELECT count(*) FROM runs").fetchall()


def import_written(path, _):
    write(f"{path}/written.py", "w", f"VALUE = {path!r}")
    sys.path.insert(0, os.path.abspath(path))
    try:
        importlib.invalidate_caches()
        return importlib.import_module("written").VALUE
    finally:
        del sys.path[0]
        sys.modules.pop("written", None)


def archive(path, _):
    with tarfile.open(fileobj=io.BytesIO(), mode="w") as tar:
        tar.add(path, "top")
        return tar.getnames()


def save_tensor(path, _):
    import torch

    torch.save(torch.arange(3), f"{path}.pt")
    return torch.load(f"{path}.pt", mmap=True).tolist()


def save_safely(path, _):
    import torch
    from safetensors.torch import save_file

    save_file({"w": torch.arange(3)}, os.path.realpath(path))


def load_safely(path, _):
    from safetensors.torch import load_file

    return load_file(path)["w"].tolist()


OPERATIONS = {
    "write": lambda a, _: write(a, "w"),
    "append": lambda a, _: write(a, "a"),
    "create": lambda a, _: write(a, "x"),
    "update": lambda a, _: write(a, "r+", "U"),
    "write_text": lambda a, _: Path(a).write_text("pathlib"),
    "touch": lambda a, _: Path(a).touch(),
    "truncate": lambda a, _: os.truncate(a, 2),
    "chmod": lambda a, _: os.chmod(a, 0o750),
    "mkdir": lambda a, _: os.mkdir(a),
    "makedirs": lambda a, _: Path(a).mkdir(parents=True, exist_ok=True),
    "remove": lambda a, _: os.remove(a),
    "rmdir": lambda a, _: Path(a).rmdir(),
    "rmtree": lambda a, _: shutil.rmtree(a),
    "rename": lambda a, b: os.rename(a, b),
    "replace": lambda a, b: str(Path(a).replace(b)),
    "move": shutil.move,
    "copy": shutil.copy2,
    "copytree": lambda a, b: shutil.copytree(a, f"{HOME}/copy", symlinks=True, dirs_exist_ok=True),
    "symlink": lambda a, b: os.symlink(a, b),
    "link": lambda a, b: os.link(a, b, follow_symlinks=False),
    "glob": lambda a, _: [sorted(glob.glob(f"{a}/*")), sorted(map(str, Path(a).glob("*/*")))],
    "resolve": lambda a, _: [str(Path(a).resolve()), os.path.exists(a), os.access(a, os.R_OK)],
    "size": lambda a, _: len(Path(a).read_bytes()),
    **{f.__name__: f for f in (write_mapped, write_atomically, pass_through_temporary, in_folder)},
    **{f.__name__: f for f in (from_inside, look_twice, insert, import_written, archive)},
    **{f.__name__: f for f in (save_tensor, save_safely, load_safely)},
}
NATIVE = ["save_tensor", "save_safely", "load_safely"]
PATHS = [
    "out",
    "out/train.log",
    "out/checkpoint-500",
    "out/checkpoint-500/optimizer.pt",
    "runs.log",
    "linked",
]
PATHS += [
    "latest",
    "latest/optimizer.pt",
    "latest/../train.log",
    "best_model",
    "best_model/model.safetensors",
]
PATHS += ["new", "new/train.log", "new/model.safetensors", "new/checkpoint-500", "out/new", "copy"]


def draw(random, names):
    def path():
        return random.choice(["", "@/", "./"]) + random.choice(PATHS)

    return [[random.choice(names), path(), path()] for _ in range(100)]


def view(folder):
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_symlink():
            yield entry.path, os.readlink(entry), os.path.isdir(entry)
        elif entry.is_dir():
            yield entry.path, entry.stat().st_mode
            yield from view(entry.path)
        else:
            content = Path(entry).read_bytes()
            yield entry.path, entry.stat().st_mode, len(content), content[:20], entry.is_file()


def perform(steps):
    for name, *paths in steps:
        try:
            result = OPERATIONS[name](*(path.replace("@", HOME) for path in paths))
        except Exception as error:
            # Each library has its own error for a path that it cannot open.
            result = "failed" if name in [*NATIVE, "insert"] else type(error)
        yield f"{name} {paths}: {result} {list(view('.'))}".replace(HOME, "@")


if __name__ == "__main__":
    print(*perform(json.loads(sys.argv[1])), sep="\n")
