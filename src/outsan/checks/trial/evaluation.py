"""The trainer's own evaluation loop on a few batches, or a model's forward where there is no trainer."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from outsan.caches import CACHE_FIELD, CACHE_SPELLINGS, is_cache
from outsan.checks.report import Skipped
from outsan.checks.trial import sandbox
from outsan.checks.trial.batches import Batch, copied, sample
from outsan.checks.trial.failure import Failure, Place, staged
from outsan.checks.trial.leaves import address, leaves
from outsan.checks.trial.training import call
from outsan.predictions.preparation import generation_options
from outsan.training.patch import options, patch, unpatch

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


class Leaf(NamedTuple):
    """A tensor's shape, or else what was found in its place."""

    shape: tuple[int, ...] | None
    kind: str


@dataclass
class Step:
    """The leaves of one batch, by path.

    Attributes:
        returned: The predictions that the loop has to detach and pad.
        collected: What it has to join: the labels, and the predictions once they are preprocessed.
    """

    rows: int | None
    returned: dict[str, Leaf] = field(default_factory=dict)
    collected: dict[str, Leaf] = field(default_factory=dict)


@dataclass
class Evaluation:
    """What happened in evaluation.

    Attributes:
        trainer: None for a model that was checked by itself. Its steps are what Trainer would keep.
        output: The model's first output.
        failure: What stopped the loop.
        incurable: What stops it under `patch` as well.
        nbytes: The size of the predictions and labels that it returned.
        changed: The tensors of a batch that were edited in place.
    """

    trainer: Any
    request: Request
    patched: bool = False
    batches: list[Batch] = field(default_factory=list)
    loader: object = None
    steps: list[Step] = field(default_factory=list)
    output: object = None
    failure: Failure | None = None
    incurable: Failure | None = None
    nbytes: int = 0
    changed: dict[str, Place] = field(default_factory=dict)

    @property
    def joins(self) -> bool:
        """Whether the batches get joined into one array per leaf."""
        args = getattr(self.trainer, "args", None)
        one_by_one = getattr(args, "batch_eval_metrics", False) and not self.request.predicting
        return getattr(args, "eval_do_concat_batches", True) and not one_by_one

    @property
    def generates(self) -> bool:
        """Whether the loop calls `generate`."""
        args = getattr(self.trainer, "args", None)
        loss_only = self.request.loss_only or getattr(args, "prediction_loss_only", False)
        return getattr(args, "predict_with_generate", False) and not loss_only

    @property
    def hidden_from_evaluate(self) -> bool:
        """Whether only `predict` would collect outputs: without metrics, `evaluate` keeps the loss alone."""
        return (
            self.trainer is not None and self.trainer.compute_metrics is None and not self.request.predicting
        )


def of_model(model: nn.Module, batches: list[Batch]) -> Evaluation:
    evaluation = Evaluation(None, Request(None), batches=batches)
    try:
        with sandbox.of_model(model), torch.no_grad():
            config = getattr(model, "config", None)
            # From transformers 5.0, Trainer overwrites this with an argument that is off by default.
            arguments = (
                getattr(sys.modules.get("transformers"), "TrainingArguments", None) if config else None
            )
            if config is not None and hasattr(arguments, "use_cache"):
                config.use_cache = False
            for batch in batches:
                with copied(batch, evaluation.changed) as inputs:
                    output = call(model.eval(), inputs)
                evaluation.output = evaluation.output if evaluation.steps else output
                kept = _kept_by_trainer(model, output, None)
                labels = inputs.get("labels", ()) if isinstance(inputs, Mapping) else ()
                evaluation.steps.append(Step(batch.rows, kept, kept | _outline(leaves(labels, "labels"))))
    except Skipped:
        raise
    except Exception as error:
        evaluation.failure = evaluation.incurable = Failure.of(error)
    return evaluation


def of_trainer(trainer: Any, request: Request) -> Evaluation:
    if request.dataset is None:
        raise Skipped("the trainer has no eval_dataset")
    evaluation = Evaluation(trainer, request, patched=options(trainer) is not None)
    _attempt(evaluation)
    evaluation.incurable = evaluation.failure
    if evaluation.failure and evaluation.batches and not evaluation.patched:
        # A report recommends `patch` only for what it has seen `patch` fix.
        second = Evaluation(
            trainer, request, patched=True, batches=evaluation.batches, loader=evaluation.loader
        )
        _attempt(second)
        evaluation.incurable, evaluation.nbytes = second.failure, second.nbytes
    return evaluation


def _attempt(evaluation: Evaluation) -> None:
    trainer, request = evaluation.trainer, evaluation.request

    def make_loader(dataset: object) -> Any:
        make = trainer.get_test_dataloader if request.predicting else trainer.get_eval_dataloader
        evaluation.loader = make(dataset)
        return evaluation.loader

    try:
        with sandbox.of_trainer(trainer, request.dataset), ExitStack() as stack:
            if not evaluation.batches:
                evaluation.batches = sample(request.dataset, trainer.args.eval_batch_size, make_loader)
            if not evaluation.patched:
                _observe(evaluation)
            elif options(trainer) is None:
                stack.callback(unpatch, patch(trainer))
            inputs = [stack.enter_context(copied(batch, evaluation.changed)) for batch in evaluation.batches]
            result = _loop(trainer, request, _Replay(inputs, evaluation.loader))
            arrays = leaves((result.predictions, result.label_ids))
            evaluation.nbytes = sum(getattr(array, "nbytes", 0) for _, array in arrays)
    except Skipped:
        raise
    except Exception as error:
        evaluation.failure = Failure.of(error)


def _loop(trainer: Any, request: Request, loader: object) -> Any:
    """Enter the loop as `evaluate` and `predict` do. Subclasses override those to post-process and save."""
    args = trainer.args
    if trainer.compute_metrics is not None:
        trainer.compute_metrics = lambda *_, **__: {}  # It may write files, or need every example.
    if getattr(trainer, "evaluator", None) is not None:
        trainer.evaluator = None  # sentence-transformers' loop ends with this, on a dataset of its own.
    # During training the model is not cast for `bf16_full_eval`.
    trainer.is_in_train = trainer.train_dataset is not None and not request.predicting
    if trainer.preprocess_logits_for_metrics is not None:
        trainer.preprocess_logits_for_metrics = partial(
            staged, "preprocess", trainer.preprocess_logits_for_metrics
        )
    args.prediction_loss_only |= request.loss_only
    if getattr(args, "predict_with_generate", False):
        if hasattr(trainer.model, "generate"):
            vars(trainer.model)["generate"] = partial(staged, "generate", trainer.model.generate)
        trainer._gen_kwargs = generation_options(
            trainer, {"max_time": _GENERATION_SECONDS, **request.generation}
        )
    description = "Prediction" if request.predicting else "Evaluation"
    return trainer.evaluation_loop(loader, description=description, ignore_keys=request.ignore_keys)


class _Replay(list[Any]):
    """Batches in the place of the loader that they came from, with what a loop may ask of that."""

    def __init__(self, inputs: list[Any], loader: object) -> None:
        super().__init__(inputs)
        for name in ("dataset", "collate_fn", "batch_size"):
            setattr(self, name, getattr(loader, name, None))


def _observe(evaluation: Evaluation) -> None:
    """Record a `Step` for each batch. The loop holds bare tuples, so names come from the model's output."""
    trainer, steps = evaluation.trainer, evaluation.steps
    model, prediction_step, preprocess = (
        trainer.model,
        trainer.prediction_step,
        trainer.preprocess_logits_for_metrics,
    )
    outputs: list[object] = []

    def keep_latest(_module: nn.Module, _args: object, output: object) -> None:
        outputs[:] = [output]

    def observed_step(*args: Any, **kwargs: Any) -> Any:
        step = Step(evaluation.batches[len(steps)].rows)
        steps.append(step)
        outputs.clear()
        try:
            _, predictions, labels = result = staged("prediction_step", prediction_step, *args, **kwargs)
        except Exception as error:
            # Up to transformers 4.40, `nested_detach` fails on a cache before the step returns.
            if outputs and "has no attribute 'detach'" in str(error):
                step.returned = _kept_by_trainer(model, outputs[-1], evaluation.request.ignore_keys)
            raise
        finally:
            if evaluation.output is None and outputs:
                evaluation.output = outputs[-1]
        names = trainer.label_names
        several = len(names) > 1 and isinstance(labels, tuple) and len(labels) == len(names)
        by_name = dict(zip(names, labels, strict=True)) if several else {(names or ["labels"])[0]: labels}
        labelled = {} if labels is None else _outline(leaves(by_name))
        step.returned = _named(predictions, outputs)
        step.collected = labelled | (step.returned if preprocess is None else {})
        return result

    def observed_preprocess(*args: Any, **kwargs: Any) -> Any:
        predictions = preprocess(*args, **kwargs)
        steps[-1].collected |= _named(predictions, outputs)
        return predictions

    model.register_forward_hook(keep_latest)
    trainer.prediction_step = observed_step
    if preprocess is not None:
        trainer.preprocess_logits_for_metrics = observed_preprocess


def _kept_by_trainer(model: nn.Module, output: object, ignore_keys: list[str] | None) -> dict[str, Leaf]:
    config = getattr(model, "config", None)
    if ignore_keys is None and config is not None:
        ignore_keys = getattr(config, "keys_to_ignore_at_inference", None)
        ignore_keys = _ignored_by_default() if ignore_keys is None else ignore_keys
    return _outline(output_leaves(output, [*(ignore_keys or ()), "loss"]))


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


def output_leaves(output: object, ignored: Collection[str] = ()) -> Iterator[tuple[str, object]]:
    """The leaves of an output, by the paths that `keep` and `drop` know them by."""
    if isinstance(output, dict):
        respelled = CACHE_SPELLINGS if hasattr(output, "to_tuple") else ()  # That is a `ModelOutput`.
        output = {CACHE_FIELD if k in respelled else k: v for k, v in output.items() if k not in ignored}
    return leaves(output)


def _named(predictions: object, outputs: list[object]) -> dict[str, Leaf]:
    """Outline `predictions`, calling each leaf that comes from the model's output by its path there."""

    def identity(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            return (address(leaf), leaf.shape, leaf.storage_offset()) if address(leaf) else id(leaf)
        return id(leaf)

    candidates: dict[object, list[str]] = {}
    for path, leaf in output_leaves(outputs[-1] if outputs else ()):
        candidates.setdefault(identity(leaf), []).append(path)
    found = () if predictions is None else leaves(predictions, "predictions")
    return _outline(((candidates.get(identity(leaf)) or [path]).pop(0), leaf) for path, leaf in found)


def _outline(found: Iterable[tuple[str, object]]) -> dict[str, Leaf]:
    def outline(leaf: object) -> Leaf:
        if isinstance(leaf, torch.Tensor):
            return Leaf(tuple(leaf.shape), "a tensor")
        name = type(leaf).__name__
        return Leaf(
            None, "None" if leaf is None else f"a cache ({name})" if is_cache(leaf) else f"of type {name}"
        )

    return {path: outline(leaf) for path, leaf in found}
