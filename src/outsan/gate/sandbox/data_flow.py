"""Whether the statement that raised depends on an earlier call's result, through variables."""

from __future__ import annotations

import ast
import linecache
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from types import FrameType

# A result does not pass through their objects. A trainer that was given one as its name is not made of it.
_OPAQUE = ("transformers.trainer", "transformers.training_args", "torch.nn.", "accelerate.")
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_Frames = Sequence[tuple[FrameType, int]]


def uses_result(error: BaseException, calls: Sequence[Sequence[object]]) -> bool:
    """`calls` has the file, function and line of each call on the way to the result."""
    frames = list(traceback.walk_tb(error.__traceback__))
    functions = {(file, name) for file, name, _ in calls}
    shared = [n for n, (f, _) in enumerate(frames) if (f.f_code.co_filename, f.f_code.co_name) in functions]
    # Those of its callers' lines that lead to both, such as `main()`, say nothing.
    outer = {(frame.f_code.co_filename, line) for frame, line in frames[: shared[-1]]} if shared else set()
    sources = {(file, line) for file, _, line in calls} - outer
    in_these_files = [
        n for n, (f, _) in enumerate(frames) if any(f.f_code.co_filename == s[0] for s in sources)
    ]
    return bool(in_these_files) and _depends(frames[: in_these_files[-1] + 1], sources)


def _depends(frames: _Frames, sources: set[tuple[object, object]]) -> bool:
    """Follow the variables of the innermost frame's statement back, and its arguments into the caller."""
    frame, line = frames[-1]
    file = frame.f_code.co_filename
    statements = list(_statements(file))

    def holds(statement: ast.stmt, number: object) -> bool:
        last = max((getattr(node, "end_lineno", 0) for node in _head(statement)), default=0)
        return number in range(statement.lineno, max(last, statement.lineno) + 1)

    def is_source(statement: ast.stmt) -> bool:
        return any(holds(statement, number) for name, number in sources if name == file)

    # The conditions and loops that it stands in count too.
    pending = [
        each
        for each in statements
        if holds(each, line)
        or (isinstance(each, ast.If | ast.For | ast.While) and each.lineno <= line <= (each.end_lineno or 0))
    ]
    names: set[str] = set()
    for statement in pending:
        if is_source(statement):
            return True
        for name in _names(statement, ast.Load) - names:
            names.add(name)
            setting = [each for each in statements if name in _names(each, ast.Store) and each not in pending]
            pending += [each for each in setting if is_source(each) or _passes_on(frame, name)]
    arguments = frame.f_code.co_varnames[: frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount]
    is_given = any(_passes_on(frame, name) for name in names.intersection(arguments))
    return is_given and len(frames) > 1 and _depends(frames[:-1], sources)


def _statements(file: str) -> Iterator[ast.stmt]:
    with suppress(SyntaxError, ValueError):
        tree = ast.parse("".join(linecache.getlines(file)))
        yield from (node for node in ast.walk(tree) if isinstance(node, ast.stmt))


def _head(statement: ast.stmt) -> Iterator[ast.AST]:
    """The nodes of a statement, without the blocks under it."""
    for field, value in ast.iter_fields(statement):
        for node in () if field in _BLOCKS else value if isinstance(value, list) else [value]:
            if isinstance(node, ast.AST):
                yield from ast.walk(node)


def _names(statement: ast.stmt, use: type[ast.expr_context]) -> set[str]:
    """The variables and attributes that it reads or sets. To set an item is to set its container."""
    nodes = [node for node in _head(statement) if isinstance(getattr(node, "ctx", None), use)]
    variables = (node.value if isinstance(node, ast.Subscript) else node for node in nodes)
    return {ast.unparse(node) for node in variables if isinstance(node, ast.Name | ast.Attribute)}


def _passes_on(frame: FrameType, name: str) -> bool:
    first, *attributes = name.split(".")
    try:
        value = frame.f_locals[first] if first in frame.f_locals else frame.f_globals[first]
        value = reduce(lambda owner, key: vars(owner)[key], attributes, value)
    except (KeyError, TypeError):  # It is a variable of a function that has returned.
        return not attributes
    return isinstance(value, tuple) or not any(
        cls.__module__.startswith(_OPAQUE) for cls in type(value).__mro__
    )
