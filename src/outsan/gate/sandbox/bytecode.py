"""Compiled modules, which a confined process may not leave beside their source.

uv installs packages without them, and compiling torch and transformers doubles the time that they take to
import. So the processes of one command share what they have compiled.
"""

from __future__ import annotations

import marshal
import os
import sys
from contextlib import suppress
from functools import partial
from importlib.util import source_hash
from pathlib import Path
from typing import Any

from outsan.gate.hooks import Table, Wrapper


def kept_in(folder: Path) -> Table:
    return {"importlib.machinery": {"SourceFileLoader.source_to_code": partial(_compile, folder)}}


def _compile(folder: Path, original: Wrapper, /, loader: Any, source: Any, *args: Any, **options: Any) -> Any:
    if not isinstance(source, bytes):  # Type checkers pass a syntax tree that they have changed.
        return original(loader, source, *args, **options)
    file = folder / source_hash(repr((sys.flags.optimize, args, options)).encode() + source).hex()
    with suppress(FileNotFoundError):
        return marshal.loads(file.read_bytes())
    code = original(loader, source, *args, **options)
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        (spare := folder / os.urandom(8).hex()).write_bytes(marshal.dumps(code))
        spare.replace(file)
    return code
