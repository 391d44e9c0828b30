"""Watching accelerate, FSDP and DeepSpeed read their configs, to find the key that they refuse."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from outsan.gate.checks.ranks.facts import BadConfig
from outsan.gate.failure import NOWHERE, Failure
from outsan.gate.hooks import wrap_everywhere
from outsan.gate.journal import Journal
from outsan.undo import Overrides

# The launcher reads accelerate's file, and the ranks get its values.
_VARIABLE = "OUTSAN_CONFIGS"
_ARGUMENTS = "TrainingArguments.__post_init__"
_READERS = {
    "accelerate.commands.config.config_args": ["load_config_from_file"],
    "accelerate.commands.launch": ["_validate_launch_command"],
    "accelerate.utils.launch": ["prepare_multi_gpu_env", "prepare_deepspeed_cmd_env"],
    "accelerate.utils.deepspeed": ["HfDeepSpeedConfig.__init__"],
    "accelerate.utils.dataclasses": [
        *(f"FullyShardedDataParallelPlugin.{name}" for name in ("__post_init__", "set_auto_wrap_policy")),
        *(f"DeepSpeedPlugin.{name}" for name in ("__post_init__", "deepspeed_config_process")),
    ],
    "transformers.training_args": [_ARGUMENTS],
    "transformers.integrations.deepspeed": ["HfTrainerDeepSpeedConfig.trainer_config_finalize"],
    "deepspeed.runtime.config": ["DeepSpeedConfig.__init__"],
}
_ENTRY = re.compile(r"""["']?([A-Za-z_][\w.]*)["']?[ \t]*:[ \t]*["']?([^"',\s{}\[\]]*)""")


@contextmanager
def watching(journal: Journal) -> Iterator[None]:
    # The text of each config, by its file. One that was given as a dict has none.
    texts: dict[str, str] = json.loads(os.environ.get(_VARIABLE, "{}"))

    def read(name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = [getattr(each, key, None) for each in args[:1] for key in ("deepspeed", "fsdp_config")]
        for given in arguments if name == _ARGUMENTS else [*args, *kwargs.values()]:
            if isinstance(given, str | Path) and os.path.isfile(given):  # noqa: PTH113, as it may be JSON.
                texts[str(Path(given).absolute())] = Path(given).read_text("utf-8", "replace")
                os.environ[_VARIABLE] = json.dumps(texts)
            elif isinstance(given, dict) and name == _ARGUMENTS:
                texts[""] = json.dumps(given, indent=0, default=str)
        try:
            return original(*args, **kwargs)
        except Exception as error:
            if found := _at_syntax_error(error, texts) or (name != _ARGUMENTS and _named(error, texts)):
                file, line, key = found
                journal.add(BadConfig(Failure.of(error), key, (file, line) if file else NOWHERE))
            raise

    with Overrides() as undo:
        wrap_everywhere(
            {key: {name: partial(read, name) for name in names} for key, names in _READERS.items()}, undo
        )
        yield


def _entries(text: str) -> Iterator[tuple[int, int, str, str]]:
    """The position, line, key and value of each entry of JSON or YAML, which need not be valid."""
    for entry in _ENTRY.finditer(text):
        yield entry.start(), text.count("\n", 0, entry.start()) + 1, entry[1], entry[2]


def _at_syntax_error(error: Exception, texts: dict[str, str]) -> tuple[str, int, str] | None:
    """The file and line where parsing stopped, and the last key before that."""
    mark = getattr(error, "problem_mark", None)  # YAML's.
    for file, text in texts.items():
        if isinstance(error, json.JSONDecodeError) and error.doc == text:
            position, line = error.pos, error.lineno
        elif mark and str(Path(mark.name).absolute()) == file:
            position, line = mark.index, mark.line + 1
        else:
            continue
        return file, line, ["", *(key for start, _, key, _ in _entries(text) if start < position)][-1]
    return None


def _named(error: Exception, texts: dict[str, str]) -> tuple[str, int, str] | None:
    """The entry whose key the error mentions first, or else whose value."""
    message, matches = "" if isinstance(error, ImportError) else str(error).lower(), []
    for file, text in texts.items():
        for _, line, key, value in _entries(text):
            # Only a key with a value of its own: "zero_optimization.stage" names the second.
            words = [key, key.removeprefix("fsdp_")] if value else []
            if len(value) > 3 and value.lower() not in ("true", "false", "auto", "null"):
                words.append(value)
            for order, word in enumerate(words):
                if found := re.search(rf"(?<![\w-]){re.escape(word.lower())}(?![\w-])", message):
                    is_value = order == len(words) - 1 and word == value
                    # "DeepSpeed" in a sentence is less of a mention of DEEPSPEED than "bf16" is of bf16.
                    matches.append((is_value, word not in str(error), found.start(), file, line, key))
    return min(matches)[3:] if matches else None
