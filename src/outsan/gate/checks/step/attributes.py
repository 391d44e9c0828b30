"""Reading the model's source for a `self.x` that nothing sets.

That reaches code which cannot run here, such as flash attention on a CPU.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from torch import nn

from outsan.gate.checks.step.facts import DryRun, UnsetAttribute
from outsan.gate.failure import Place
from outsan.gate.journal import Journal, Skipped

# `PreTrainedModel` sets this on its submodules when checkpointing is switched on, and only then is it read.
_SET_FROM_OUTSIDE = {"_gradient_checkpointing_func"}


class _Method(NamedTuple):
    file: str
    tree: ast.FunctionDef


def scan(model: nn.Module, journal: Journal) -> None:
    """Record each such read, and whether a dry run in the journal failed in a module of that class."""
    failures = [run.failure for run in journal.of(DryRun) if run.failure]
    config = getattr(model, "config", None)
    by_class: dict[type, dict[str, nn.Module]] = {}
    for path, module in model.named_modules():
        by_class.setdefault(type(module), {})[path] = module
    for cls, modules in by_class.items():
        failed = [failure for failure in failures if failure.module in modules]
        for variant in [cls, *_unused_variants(cls, by_class)]:
            causes = {failure.missing: failure.place for failure in failed if variant is cls}
            proven = {name: place for name, place in causes.items() if name}
            for name, place in (dict(_reads(variant)) | proven).items():
                lacking = [p for p, m in modules.items() if not (hasattr(variant, name) or hasattr(m, name))]
                if lacking and (name in proven or not _may_be_set(variant, cls, name)):
                    met = name in causes or None in causes
                    names = (lacking[0], name, variant.__name__, cls.__name__)
                    journal.add(UnsetAttribute(*names, place, met, in_config=hasattr(config, name)))
    if unread := [cls.__name__ for cls in by_class if _forward_lacks_source(cls)]:
        raise Skipped(f"the source of {', '.join(unread)} cannot be read")


def _unused_variants(cls: type, used: dict[type, dict[str, nn.Module]]) -> list[type]:
    """Up to transformers 4.47, and in remote code, each attention kernel is a subclass in the same file."""
    if _is_torchs(cls) or "Attention" not in cls.__name__:
        return []
    subclasses: list[type] = cls.__subclasses__()
    return [sub for sub in subclasses if sub.__module__ == cls.__module__ and sub not in used]


def _reads(cls: type) -> Iterator[tuple[str, Place]]:
    """The attributes of `self` that `forward` reads, itself or through other methods."""
    pending, seen = ["forward"], {"forward"}
    while pending:
        if method := _parse(inspect.getattr_static(cls, pending.pop(), None)):
            for node in _attributes(method.tree, ast.Load):
                if node.attr not in seen and not node.attr.startswith("__"):
                    seen.add(node.attr)
                    pending.append(node.attr)
                    yield node.attr, (method.file, node.lineno)


def _may_be_set(variant: type, built: type, name: str) -> bool:
    """Whether an attribute that an instance of `built` lacks may be there by the time that it is read."""
    if name in _SET_FROM_OUTSIDE:
        return True
    for base in variant.__mro__:
        always, sometimes = _assigned(base)
        # What the constructor always sets, and yet an instance lacks, has been deleted since.
        if name in sometimes or (name in always and not issubclass(built, base)):
            return True
    from_outside = re.compile(rf"(?<!\bself)(?<!config)\.{name}\s*=(?!=)")
    forward = _parse(inspect.getattr_static(variant, "forward", None))
    return forward is not None and any(map(from_outside.search, linecache.getlines(forward.file)))


@lru_cache(maxsize=1024)
def _assigned(cls: type) -> tuple[set[str], set[object]]:
    """The attributes that a class's constructor always sets, and those that the class may set or test for.

    What is set under a condition is usually read under the same one.
    """
    always: set[str] = set()
    sometimes: set[object] = set()
    for method in _methods(cls):
        lines = method.body if method.name == "__init__" else []
        targets = [target for line in lines if isinstance(line, ast.Assign) for target in line.targets]
        for node in _attributes(method, ast.Store):
            (always if node in targets else sometimes).add(node.attr)
        # As a string, a name is in `hasattr`, `setattr` or `register_buffer`.
        sometimes.update(node.value for node in ast.walk(method) if isinstance(node, ast.Constant))
    return always, sometimes


def _methods(cls: type) -> list[ast.FunctionDef]:
    if cls is object or _is_torchs(cls):
        return []
    # The class's source has what a class decorator hides. In a notebook only functions have any.
    if isinstance(definition := _definition(cls), ast.ClassDef):
        return [node for node in definition.body if isinstance(node, ast.FunctionDef)]
    return [method.tree for method in map(_parse, vars(cls).values()) if method]


def _attributes(function: ast.FunctionDef, context: type[ast.expr_context]) -> list[ast.Attribute]:
    return [
        node
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, context)
        and isinstance(node.value, ast.Name)
        and node.value.id == "self"
    ]


def _forward_lacks_source(cls: type) -> bool:
    forward = inspect.getattr_static(cls, "forward", None)
    return inspect.isfunction(forward) and not _is_torchs(forward) and _parse(forward) is None


def _is_torchs(defined: object) -> bool:
    return str(defined.__module__).startswith("torch.")


def _parse(member: object) -> _Method | None:
    function = member.fget if isinstance(member, property) else member
    if not inspect.isfunction(function) or _is_torchs(function):
        return None
    function = inspect.unwrap(function)
    tree = _definition(function)
    return _Method(inspect.getfile(function), tree) if isinstance(tree, ast.FunctionDef) else None


@lru_cache(maxsize=1024)
def _definition(defined: Any) -> ast.stmt | None:
    """The syntax tree of a function or class, with the line numbers of its file."""
    try:
        lines, start = inspect.getsourcelines(defined)
        if not lines[0][0].isspace():
            return ast.parse("\n" * (start - 1) + "".join(lines)).body[0]
        # An `if` takes any indentation, even where a docstring or a comment would defeat `textwrap.dedent`.
        block: Any = ast.parse("\n" * (start - 2) + "if True:\n" + "".join(lines)).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    statement: ast.stmt = block.body[0]
    return statement
