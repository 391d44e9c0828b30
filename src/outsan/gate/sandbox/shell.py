"""The ordinary part of the shell's language, run in a confined Python process.

A real shell would redirect to the real files, and start programs unseen. This one has lists, pipes,
redirections, quotes, variables, `$(...)` and patterns. A line with anything else is left out whole.
"""

from __future__ import annotations

import glob
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

_EXPANSION = r"\$(?:\w+|\{\w+\}|\?|\((?:[^()'\"]|'[^']*'|\"[^\"]*\")*\))"
_PIECE = rf"""'[^']*'|"(?:{_EXPANSION}|\\.|\$(?![({{])|[^"\\`$])*"|\\.|{_EXPANSION}|[^\s|&;<>()'"\\`$]+"""
_TOKEN = re.compile(
    rf"(?:[ \t]|\\\n|(?<!\S)#.*)+|(?P<redirection>[012]?(?:>>|>&|>|<(?!<))|&>>?)"
    rf"|(?P<operator>&&|\|\||[|&;\n])|(?P<word>(?:{_PIECE})+)"
)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_KEYWORDS = {"if", "for", "while", "until", "case", "function", "{", "[[", "!", "eval", "trap", "source", "."}
_PREFIXES = ("env", "exec", "export", "nohup", "time")
_NOT_FOUND = 127


@dataclass
class Command:
    """Words as they were typed, the redirections with their targets, and the operator that follows."""

    words: list[str] = field(default_factory=list)
    redirections: list[tuple[str, str]] = field(default_factory=list)
    then: str = ";"


def parse(line: str) -> list[Command] | None:
    """None if the line needs a real shell."""
    commands, position, redirection = [Command()], 0, ""
    while position < len(line):
        if not (token := _TOKEN.match(line, position)):
            return None
        position, command = token.end(), commands[-1]
        if word := token["word"]:
            bare = re.sub(r"""'[^']*'|"[^"]*\"""", "", word)
            inner = (each[2:-1] for each in re.findall(_EXPANSION, word) if each[1] == "(" and word[0] != "'")
            if re.search(r"\{.*(,|\.\.).*\}", bare) or None in map(parse, inner):
                return None
            if redirection:
                command.redirections.append((redirection, word))
            elif not command.words and word in _KEYWORDS:
                return None
            else:
                command.words.append(word)
            redirection = ""
        elif token.lastgroup and redirection:
            return None
        elif token["redirection"]:
            redirection = token["redirection"]
        elif token["operator"] and (command.words or command.redirections):
            command.then = token["operator"]
            commands.append(Command())
    return None if redirection else [each for each in commands if each.words or each.redirections]


class Shell:
    def __init__(self, stops_at_failure: bool = False, output: int = 1) -> None:
        self._variables, self._exported = dict(os.environ), set(os.environ)
        self._stops, self._whole_pipe, self._output, self._status = stops_at_failure, False, output, 0
        self._has_ended = False

    def run(self, line: str) -> int:
        pipeline, before = list[Command](), ";"
        for command in parse(line) or ():
            pipeline.append(command)
            if command.then == "|":
                continue
            if {"&&": self._status == 0, "||": self._status != 0}.get(before, True):
                self._status = self._run_pipeline(pipeline)
                if self._has_ended or (self._status and self._stops and command.then in ";\n"):
                    break
            pipeline, before = [], command.then
        return self._status

    def _run_pipeline(self, pipeline: list[Command]) -> int:
        started, source = [], os.dup(0)
        for command in pipeline:
            following, target = (-1, os.dup(self._output)) if command is pipeline[-1] else os.pipe()
            with ExitStack() as stack:
                for descriptor in (source, target):
                    stack.callback(os.close, descriptor)
                started.append(self._start(command, [source, target, 2], stack))
            source = following
        if pipeline[-1].then == "&":
            return 0
        statuses = [each if isinstance(each, int) else each.wait() for each in started]
        status = next(filter(None, reversed(statuses)), 0) if self._whole_pipe else statuses[-1]
        return status if status >= 0 else 128 - status

    def _start(self, command: Command, streams: list[int], stack: ExitStack) -> subprocess.Popen[bytes] | int:
        """The process, or the status if there is nothing to wait for."""
        typed, settings = list(command.words), dict[str, str]()
        is_export = typed[:1] == ["export"]
        while typed and (_ASSIGNMENT.match(typed[0]) or (typed[0] in _PREFIXES and typed[1:])):
            name, is_set, value = typed.pop(0).partition("=")
            if is_set:
                settings[name] = self._text(value)
        words = [each for word in typed for each in self._fields(word)]
        if words[:2] == ["command", "-v"]:
            words[:2] = ["which"]
        try:
            for operator, target in command.redirections:
                self._redirect(operator, self._text(target), streams, stack)
            if is_export or not words:
                self._variables |= settings
                self._exported |= {*settings, *words} if is_export else set()
                return 0
            if (status := self._builtin(*words)) is not None:
                return status
        except (OSError, ValueError, IndexError) as error:
            os.write(streams[2], f"sh: {error}\n".encode())
            return 1
        variables = {name: value for name, value in self._variables.items() if name in self._exported}
        try:
            stdin, stdout, stderr = streams
            return subprocess.Popen(
                words, stdin=stdin, stdout=stdout, stderr=stderr, env=variables | settings
            )
        except OSError:
            os.write(streams[2], f"sh: {words[0]}: not found\n".encode())
            return _NOT_FOUND

    def _builtin(self, name: str, *arguments: str) -> int | None:
        if name == "cd":
            os.chdir(arguments[0] if arguments else Path.home())
            self._variables["PWD"] = str(Path.cwd())
        elif name == "set":
            self._stops |= any(re.fullmatch(r"-\w*e\w*", each) for each in arguments)
            self._whole_pipe |= "pipefail" in arguments
        elif name == "exit":
            self._has_ended = True
            return int(arguments[0]) if arguments else self._status
        elif name not in (":", "ulimit", "umask", "wait"):
            return None
        return 0

    def _redirect(self, operator: str, target: str, streams: list[int], stack: ExitStack) -> None:
        number = int(operator[0]) if operator[0].isdecimal() else 0 if operator == "<" else 1
        if operator.endswith("&") and target.isdecimal():
            streams[number] = streams[int(target)]
            return
        mode = "rb" if "<" in operator else "ab" if ">>" in operator else "wb"
        streams[number] = stack.enter_context(Path(target).open(mode)).fileno()  # noqa: SIM115
        if "&" in operator:
            streams[2] = streams[1]

    def _text(self, word: str) -> str:
        return "".join(text for text, _ in self._pieces(word))

    def _fields(self, word: str) -> list[str]:
        """The arguments that a word stands for, once what is not quoted is split and matched with files."""
        fields: list[list[tuple[str, bool]]] = [[]]
        for text, is_quoted in self._pieces(word):
            for number, part in enumerate([text] if is_quoted else re.split(r"\s+", text)):
                fields += [[]] if number else []
                fields[-1] += [(part, is_quoted)] if part or is_quoted else []
        found: list[str] = []
        for parts in filter(None, fields):
            pattern = "".join(glob.escape(text) if is_quoted else text for text, is_quoted in parts)
            found += sorted(glob.glob(pattern)) or ["".join(text for text, _ in parts)]  # noqa: PTH207
        return found

    def _pieces(self, word: str) -> Iterator[tuple[str, bool]]:
        """The text of each part of a word, and whether it is quoted."""
        for number, piece in enumerate(re.findall(_PIECE, word)):
            if piece[0] == '"':
                yield (
                    re.sub(rf'\\[$`"\\]|{_EXPANSION}', lambda found: self._value(found[0]), piece[1:-1]),
                    True,
                )
            elif piece[0] == "'":
                yield piece[1:-1], True
            elif piece[0] in "\\$":
                yield self._value(piece), piece[0] == "\\"
            else:
                yield piece if number else os.path.expanduser(piece), False  # noqa: PTH111

    def _value(self, piece: str) -> str:
        if piece[0] == "\\":
            return piece[1]
        if piece[1] != "(":
            return str(self._status) if piece == "$?" else self._variables.get(piece.strip("${}"), "")
        with tempfile.TemporaryFile() as output, ExitStack() as stack:
            stack.callback(os.chdir, Path.cwd())
            inner = Shell(output=output.fileno())
            inner._variables, inner._exported = dict(self._variables), set(self._exported)
            inner.run(piece[2:-1])
            output.seek(0)
            return os.fsdecode(output.read()).rstrip("\n")


def main() -> None:
    options, line = sys.argv[1:]
    sys.exit(Shell(stops_at_failure="e" in options).run(line))
