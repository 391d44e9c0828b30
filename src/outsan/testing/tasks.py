"""The tasks, and which transformers class does each for a given config."""

from __future__ import annotations

from typing import Any

from outsan.errors import OutsanValueError

# Each task's auto classes, less the prefix "AutoModelFor". A type with several tasks defaults to the first
# here, which is the one it was made for: seq2seq for BART, masked for BERT, speech for Whisper.
TASKS = {
    "seq2seq": ("Seq2SeqLM",),
    "speech": ("SpeechSeq2Seq", "CTC"),
    "image-text": ("ImageTextToText", "Vision2Seq"),  # The first came in 4.46, the second left in 5.0.
    "masked": ("MaskedLM",),
    "causal": ("CausalLM",),
    "detection": ("ObjectDetection",),
    "image-classification": ("ImageClassification",),
    "sequence-classification": ("SequenceClassification",),
    "token-classification": ("TokenClassification",),
    "question-answering": ("QuestionAnswering",),
}


def auto_classes(task: str) -> list[Any]:
    import transformers

    found = (getattr(transformers, f"AutoModelFor{suffix}", None) for suffix in TASKS[task])
    return [auto for auto in found if auto is not None]


def is_remote(config: Any) -> bool:
    """Whether the config's class is remote code, which its owner has therefore chosen to trust."""
    return type(config).__module__.startswith("transformers_modules.")


def _class_names(auto: Any, config: Any) -> list[str]:
    """The names of the classes that `auto` offers for `config`, found without importing them."""
    if is_remote(config) and auto.__name__ in getattr(config, "auto_map", {}):
        return [config.auto_map[auto.__name__].rpartition(".")[2]]
    mapping = auto._model_mapping
    if type(config) in mapping._extra_content:
        return [mapping[type(config)].__name__]
    # A few types are listed under another name than their config's `model_type`.
    listed = mapping._reverse_config_mapping.get(type(config).__name__)
    names = mapping._model_mapping.get(listed, ())
    return [names] if isinstance(names, str) else list(names)


def offers(config: Any) -> dict[str, tuple[Any, list[str]]]:
    """For each task that `config` has a model for: the auto class, and the names of its classes."""
    found: dict[str, tuple[Any, list[str]]] = {}
    for task in TASKS:
        for auto in auto_classes(task):
            if names := _class_names(auto, config):
                found.setdefault(task, (auto, names))
    return found


def choose(config: Any, task: str | None) -> tuple[str, Any]:
    """The task and its auto class. The default is the task of the class that the config was saved from."""
    found = offers(config)
    if not found:
        raise OutsanValueError(
            f"{config.model_type!r} has a model for none of the tasks {', '.join(TASKS)}. "
            "Build the model from a small config of your own."
        )
    if task is None:
        saved = set(config.architectures or ())
        task = next((task for task, (_, names) in found.items() if saved & set(names)), next(iter(found)))
    if task not in found:
        raise OutsanValueError(
            f"{config.model_type!r} has no model for the task {task!r}. Pass one of: {', '.join(found)}."
        )
    return task, found[task][0]


def transformers_model(model: Any) -> Any:
    """The outermost transformers model in a module, which may be that module. None if it holds none."""
    import transformers

    return next((each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)), None)


def task_of(model: Any) -> str:
    """The task of a transformers model, or of the class that it derives from."""
    found = offers(model.config)
    # Where one class does several tasks, the fuller inputs are the better example.
    found = dict(sorted(found.items(), key=lambda item: item[0] != "image-text"))
    for cls in type(model).__mro__:
        for task, (_, names) in found.items():
            if cls.__name__ in names:
                return task
        # The text model of a multimodal type keeps only the text config, which no auto class may list.
        for task, suffixes in TASKS.items():
            if cls.__name__.endswith(tuple(f"For{suffix}" for suffix in suffixes)):
                return task
    raise OutsanValueError(
        f"{type(model).__name__} does none of the tasks {', '.join(TASKS)}. "
        "Pass a model with one of those heads, or write its batch yourself."
    )
