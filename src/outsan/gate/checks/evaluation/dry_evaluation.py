"""The trainer's own evaluation loop on a few batches, or a model's forward where there is no trainer."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from outsan.caches import CACHE_FIELD, CACHE_SPELLINGS, is_cache
from outsan.errors import OutsanError
from outsan.gate.checks.evaluation.facts import Evaluation, EvaluationStep, Leaf
from outsan.gate.checks.memory import predictions
from outsan.gate.checks.memory.facts import Memory
from outsan.gate.failure import named
from outsan.gate.jobs import dry_run, faults
from outsan.gate.jobs.batches import Batch, Copy, call, choose, draw, locate_edits
from outsan.gate.journal import Journal, Missing, Skipped
from outsan.plain import describe
from outsan.predictions.preparation import generation_options
from outsan.trainer.leaves import address, leaves
from outsan.trainer.patch import options, patch, unpatch
from outsan.undo import Overrides

# Faults of generation show in its first steps, and a large model on a CPU would go on for minutes.
_GENERATION_SECONDS = 5.0


@dataclass(frozen=True)
class Request:
    """The arguments of the `evaluate` or `predict` call to try.

    Attributes:
        loss_only: Whether to collect no predictions, as `evaluate` does without `compute_metrics`.
    """

    dataset: Any
    ignore_keys: list[str] | None = None
    generation: Mapping[str, Any] = field(default_factory=dict)
    predicting: bool = False
    loss_only: bool = False


def of_model(model: nn.Module, batches: list[Batch], journal: Journal) -> None:
    evaluation, copies = Evaluation(None, batches=len(batches)), [Copy(batch.inputs) for batch in batches]

    def run() -> None:
        with dry_run.of_model(model), torch.no_grad():
            config, library = getattr(model, "config", None), sys.modules.get("transformers")
            # From transformers 5.0, Trainer overwrites this with an argument that is off by default.
            if config and hasattr(getattr(library, "TrainingArguments", None), "use_cache"):
                config.use_cache = False
            for batch, each in zip(batches, copies, strict=True):
                output = call(model.eval(), each.inputs)
                evaluation.tree = evaluation.tree or _tree(output)
                kept = _kept_by_trainer(model, output, None)
                labels = each.inputs.get("labels", ()) if isinstance(each.inputs, Mapping) else ()
                collected = kept | _outline(leaves(labels, "labels"))
                evaluation.steps.append(EvaluationStep(batch.rows, kept, collected))
            evaluation.edits = locate_edits(copies, partial(call, model))

    evaluation.failure = evaluation.incurable = faults.of_the_job(run)
    journal.add(evaluation)
    journal.tried("evaluate")
    journal.add(Missing(Memory, "needs a trainer, which has the dataset"))


def of_trainer(trainer: Any, request: Request, journal: Journal) -> None:
    if request.dataset is None:
        raise Skipped("the trainer has no eval_dataset")
    args, loop = trainer.args, _DryLoop(trainer, request)
    one_by_one = getattr(args, "batch_eval_metrics", False) and not request.predicting
    loss_only = request.loss_only or args.prediction_loss_only
    evaluation = Evaluation(
        list(trainer.label_names),
        patched=options(trainer) is not None,
        joins=getattr(args, "eval_do_concat_batches", True) and not one_by_one,
        generates=getattr(args, "predict_with_generate", False) and not loss_only,
        hidden=trainer.compute_metrics is None and not request.predicting,
    )
    evaluation.failure = evaluation.incurable = faults.of_the_job(partial(loop.run, evaluation))
    if evaluation.failure and evaluation.batches and not evaluation.patched:
        # A report recommends `patch` only for what it has seen `patch` fix.
        evaluation.incurable = faults.of_the_job(partial(loop.run, Evaluation(None, patched=True)))
    journal.add(evaluation)
    journal.tried("evaluate")
    if evaluation.generates:
        journal.tried("generate")
    if not one_by_one:
        with journal.recording(Memory):
            journal.add(predictions.project(trainer, request.dataset, evaluation, loop.bytes_per_example))


class _DryLoop:
    """The trainer's evaluation loop, on the same few batches each time that it is run."""

    def __init__(self, trainer: Any, request: Request) -> None:
        self._trainer, self._request = trainer, request
        self._batches: list[Batch] = []
        self._loader: object = None
        self.bytes_per_example = 0.0

    def run(self, evaluation: Evaluation) -> None:
        """Fill in `evaluation`, under `patch` if it says so."""
        trainer, request = self._trainer, self._request
        with dry_run.of_trainer(trainer, request.dataset), Overrides() as undo:
            if not self._batches:
                self._batches = choose(draw(request.dataset, trainer.args.eval_batch_size, self._load))
            evaluation.batches, copies = len(self._batches), [Copy(batch.inputs) for batch in self._batches]
            _prepare(trainer, request)
            if evaluation.patched and options(trainer) is None:
                undo.on_exit(partial(unpatch, patch(trainer)))
            with Overrides() as watching:
                if not evaluation.patched:
                    _observe(trainer, request, self._batches, evaluation, watching)
                result = self._evaluate(*(each.inputs for each in copies))
            arrays = leaves((result.predictions, result.label_ids))
            size = sum(getattr(array, "nbytes", 0) for _, array in arrays)
            self.bytes_per_example = size / sum(batch.rows or 1 for batch in self._batches)
            evaluation.edits = locate_edits(copies, self._evaluate)

    def _load(self, dataset: object) -> Any:
        trainer = self._trainer
        load = trainer.get_test_dataloader if self._request.predicting else trainer.get_eval_dataloader
        self._loader = load(dataset)
        return self._loader

    def _evaluate(self, *inputs: Any) -> Any:
        """Enter the loop as `evaluate` and `predict` do. Their overrides post-process and save."""
        return self._trainer.evaluation_loop(
            _Replay(list(inputs), self._loader),
            description="Prediction" if self._request.predicting else "Evaluation",
            ignore_keys=self._request.ignore_keys,
        )


@faults.own()
def _prepare(trainer: Any, request: Request) -> None:
    args = trainer.args
    if trainer.compute_metrics is not None:
        trainer.compute_metrics = lambda *_, **__: {}  # It may write files, or need every example.
    if getattr(trainer, "evaluator", None) is not None:
        trainer.evaluator = None  # sentence-transformers' loop ends with this, on a dataset of its own.
    # During training the model is not cast for `bf16_full_eval`.
    trainer.is_in_train = trainer.train_dataset is not None and not request.predicting
    if (preprocess := trainer.preprocess_logits_for_metrics) is not None:
        trainer.preprocess_logits_for_metrics = partial(named, "preprocess", preprocess)
    args.prediction_loss_only |= request.loss_only
    if getattr(args, "predict_with_generate", False):
        if hasattr(trainer.model, "generate"):
            vars(trainer.model)["generate"] = partial(named, "generate", trainer.model.generate)
        arguments = {"max_time": _GENERATION_SECONDS, **request.generation}
        trainer._gen_kwargs = generation_options(trainer, arguments)


class _Replay(list[Any]):
    """Batches in the place of the loader that they came from, with what a loop may ask of that."""

    def __init__(self, inputs: list[Any], loader: object) -> None:
        super().__init__(inputs)
        for name in ("dataset", "collate_fn", "batch_size"):
            setattr(self, name, getattr(loader, name, None))


def _observe(
    trainer: Any, request: Request, batches: list[Batch], evaluation: Evaluation, undo: Overrides
) -> None:
    """Record a step for each batch. The loop holds bare tuples, so names come from the model's output."""
    steps, outputs = evaluation.steps, list[object]()

    def prediction_step(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        steps.append(step := EvaluationStep(batches[len(steps)].rows))
        outputs.clear()
        try:
            _, predictions, labels = result = named("prediction_step", original, *args, **kwargs)
        except Exception as error:
            # Up to transformers 4.40, `nested_detach` fails on a cache before the step returns.
            if outputs and isinstance(error, AttributeError) and error.name == "detach":
                step.returned = _kept_by_trainer(trainer.model, outputs[-1], request.ignore_keys)
            raise
        finally:
            if outputs and not evaluation.tree:
                evaluation.tree = _tree(outputs[-1])
        names = trainer.label_names
        several = len(names) > 1 and isinstance(labels, tuple) and len(labels) == len(names)
        by_name = dict(zip(names, labels, strict=True)) if several else {(names or ["labels"])[0]: labels}
        step.returned = _by_output_path(predictions, outputs)
        step.collected = {} if labels is None else _outline(leaves(by_name))
        if trainer.preprocess_logits_for_metrics is None:
            step.collected |= step.returned
        return result

    def preprocess(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        predictions = original(*args, **kwargs)
        steps[-1].collected |= _by_output_path(predictions, outputs)
        return predictions

    undo.hook(trainer.model, lambda *_: outputs.clear(), lambda _model, _args, output: outputs.append(output))
    undo.wrap(trainer, "prediction_step", prediction_step)
    undo.wrap(trainer, "preprocess_logits_for_metrics", preprocess)


@faults.own()
def _tree(output: object) -> list[tuple[str, str]]:
    try:
        return describe.lines(output)
    except OutsanError:  # It is too large to show.
        return []


@faults.own()
def _kept_by_trainer(model: nn.Module, output: object, ignore_keys: list[str] | None) -> dict[str, Leaf]:
    config = getattr(model, "config", None)
    if ignore_keys is None and config is not None:
        ignore_keys = getattr(config, "keys_to_ignore_at_inference", None)
        ignore_keys = _ignored_by_default() if ignore_keys is None else ignore_keys
    return _outline(_output_leaves(output, [*(ignore_keys or ()), "loss"]))


def _ignored_by_default() -> list[str]:
    """Nothing in transformers 4.47, `past_key_values` in 4.52, `cache` in 5.27: see what the step drops."""
    if "transformers" not in sys.modules:
        return []

    def model() -> dict[str, torch.Tensor]:
        return {name: torch.tensor(index) for index, name in enumerate(CACHE_SPELLINGS)}

    # Building a real trainer would reseed the process and set accelerate's global state.
    trainer = SimpleNamespace(
        model=SimpleNamespace(config=None),
        args=SimpleNamespace(past_index=-1),
        label_names=[],
        can_return_loss=False,
        _prepare_inputs=dict,
        compute_loss_context_manager=nullcontext,
    )
    _, kept, _ = sys.modules["transformers"].Trainer.prediction_step(trainer, model, {}, False)
    return [name for index, name in enumerate(CACHE_SPELLINGS) if index not in kept]


def _output_leaves(output: object, ignored: Collection[str] = ()) -> Iterator[tuple[str, object]]:
    """The leaves of an output, by the paths that `keep` and `drop` know them by."""
    if isinstance(output, dict):
        respelled = CACHE_SPELLINGS if hasattr(output, "to_tuple") else ()  # That is a `ModelOutput`.
        output = {CACHE_FIELD if k in respelled else k: v for k, v in output.items() if k not in ignored}
    return leaves(output)


@faults.own()
def _by_output_path(predictions: object, outputs: list[object]) -> dict[str, Leaf]:
    """Outline `predictions`, calling each leaf that comes from the model's output by its path there."""

    def identity(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor) and address(leaf):
            return address(leaf), leaf.shape, leaf.storage_offset()
        return id(leaf)

    candidates: dict[object, list[str]] = {}
    for path, leaf in _output_leaves(outputs[-1] if outputs else ()):
        candidates.setdefault(identity(leaf), []).append(path)
    found = () if predictions is None else leaves(predictions, "predictions")
    return _outline(((candidates.get(identity(leaf)) or [path]).pop(0), leaf) for path, leaf in found)


@faults.own()
def _outline(found: Iterable[tuple[str, object]]) -> dict[str, Leaf]:
    def outline(leaf: object) -> Leaf:
        if isinstance(leaf, torch.Tensor):
            return Leaf(tuple(leaf.shape), "a tensor")
        if is_cache(leaf):
            return Leaf(None, f"a cache ({type(leaf).__name__})")
        return Leaf(None, "None" if leaf is None else f"of type {type(leaf).__name__}")

    return {path: outline(leaf) for path, leaf in found}
