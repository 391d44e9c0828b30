"""Runs a trainer's own `prediction_step` so that it cannot fail on the output, and returns plain results.

The step gets the output from `compute_loss`, from calling the model or from `generate`. Up to 4.40 it crashes
on a cache right there, and it always forgets the fields' names, so all three are watched while it runs.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from outsan.collect.collector import require_list
from outsan.errors import OutsanValueError
from outsan.paths import Keys
from outsan.plain.sanitize import sanitize
from outsan.plain.select import Selection
from outsan.plain.tree import Plain, map_leaves, nodes
from outsan.trainer import cleaning
from outsan.trainer.exact_loss import Scored
from outsan.trainer.options import Options
from outsan.trainer.positions import missing_positions
from outsan.trainer.precision import generation_autocast, spare_caches_from_casting
from outsan.undo import Overrides, restore_on_exit

_GENERATION_FLAGS = (
    "For more than the sequences, generate needs return_dict_in_generate=True. For scores it also needs "
    "output_scores=True, and for sequences_scores num_beams above 1."
)


def main_input(trainer: Any) -> str:
    """The name of the input that Trainer hands to `compute_metrics`."""
    return getattr(trainer.model, "main_input_name", "input_ids")


def count_rows(trainer: Any, inputs: Any) -> int:
    """The number of rows in a batch of inputs."""
    values = [inputs.get(main_input(trainer)), *inputs.values()] if isinstance(inputs, Mapping) else inputs
    tensors = (len(value) for value in values if isinstance(value, Tensor) and value.ndim)
    lists = (len(value) for value in values if isinstance(value, list | tuple))
    return next(tensors, None) or next(lists, 0)


def splits_sequences(trainer: Any) -> bool:
    """Whether the trainer's step gives each rank a part of each sequence: context parallelism."""
    return bool(getattr(getattr(trainer.accelerator, "parallelism_config", None), "cp_enabled", False))


class PredictionStep:
    """One call of `prediction_step`.

    Attributes:
        output: What the model or `generate` returned, if the step called either.
        generated: The predictions come from `generate`.
        has_fields: The predictions are the fields of the model's output, as Trainer's own step returns them.
        scored: What the loss comes from.
    """

    # An evaluation leaves a Step under this name on the trainer, for the patched method to use.
    NEXT = "_outsan_step"

    def __init__(self, trainer: Any, options: Options, *, for_exact_loss: bool = False) -> None:
        self._trainer, self._options, self._for_exact_loss = trainer, options, for_exact_loss
        self._ignored: list[str] = []
        self._nested = False  # Inside `compute_loss` or `generate`, where the model's output is their own.
        self._tokens: Any = None
        self.output: Any = None
        self._source: Any = None  # What the predictions are taken from, under the model's names.
        self.generated = self.has_fields = False
        self._loss_only = False
        self.scored = Scored()

    def run(
        self, own: Callable[..., Any], model: Any, inputs: Any, loss_only: bool, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        """The loss, predictions and labels of `own`, the trainer's step."""
        trainer, ignored = self._trainer, args[0] if args else kwargs.get("ignore_keys")
        default = getattr(getattr(trainer.model, "config", None), "keys_to_ignore_at_inference", None)
        self._ignored = (default or []) if ignored is None else ignored
        # Asked for the loss alone, Liger's step makes no logits. "auto" first wants the trainer's own number.
        exact = self._for_exact_loss and self._options.loss == "exact"
        needs_logits = exact and not getattr(trainer.args, "predict_with_generate", False)
        self._loss_only = loss_only

        def call(overrides: Overrides) -> Any:
            self._watch(model, overrides)
            spare = copy.copy(inputs)
            try:
                return own(model, inputs, loss_only and not needs_logits, *args, **kwargs)
            except AttributeError as error:
                if not (self.generated and error.obj is self.output and hasattr(error.obj, "keys")):
                    raise
            # This step, like Seq2SeqTrainer's, takes what `generate` returns for a tensor. It gets one now.
            self._tokens = cast(Any, self.output)["sequences"]
            return own(model, spare, loss_only, *args, **kwargs)

        loss, returned, labels = restore_on_exit(call)
        if loss_only and needs_logits:
            return loss, None, None
        if returned is not None:
            returned = self._predictions(returned, inputs)
        return loss, returned, cleaning.convertible(labels, ("label_ids",), self._options)

    def _watch(self, model: Any, overrides: Overrides) -> None:
        trainer = self._trainer
        for owner in {model, trainer.model}:
            if hasattr(owner, "generate"):
                overrides.set(owner, generate=partial(self._generate, owner.generate))
        spare_caches_from_casting(model, overrides)
        if self._loss_only and not self._for_exact_loss and self._options.loss == "stock":
            return
        overrides.set(trainer, compute_loss=partial(self._compute_loss, trainer.compute_loss))
        overrides.hook(model, self._before_forward, self._after_forward)
        if self._for_exact_loss and self._options.loss != "auto":
            # The trainer's own number is not reported, so the ranks need not exchange their counts for it.
            overrides.set(trainer.args, average_tokens_across_devices=False)
        if not self._loss_only and splits_sequences(trainer):
            overrides.set(trainer, _prepare_context_parallel_inputs=_refuse_context_parallelism)

    def paths_to_keep(self, _output: Any) -> str | tuple[str, ...] | None:
        return self._options.keep

    def _predictions(self, returned: Any, inputs: Any) -> Any:
        output, drop = self.output, self._options.drop
        named = returned if output is None else output
        if self.generated:  # The step has padded the tokens.
            named = {**(output if isinstance(output, Mapping) else {}), "sequences": returned}
        if (keep := self.paths_to_keep(named)) is not None:
            try:
                self._source, kept = cleaning.kept(named, keep, drop)
            except OutsanValueError as error:
                error.args = (f"{error} {_GENERATION_FLAGS}",) if self.generated else error.args
                raise
            return kept
        if not self.generated and _is_cut(returned, output, count_rows(self._trainer, inputs)):
            return output
        plain = cleaning.predictions(returned, self._options)
        fields = _identity(self._source) if isinstance(self._source, dict | tuple | list) else ()
        self.has_fields = type(plain) in (tuple, list) and all(field in fields for field in _identity(plain))
        plain = sanitize(plain, drop=drop, copy=False) if output is None and drop else plain
        self._source = plain if output is None else self._source
        return plain

    def named_lists(self, values: Plain) -> set[Keys]:
        """Where the lists that `per_example` names are in `values`. They are known by the tensors in them."""
        names, labels = self._trainer.label_names or ["labels"], values.get("label_ids")
        several = len(names) > 1 and type(labels) is tuple and len(labels) == len(names)
        by_name = values | (dict(zip(names, labels, strict=True)) if several else {names[0]: labels})
        wanted = []
        for path in self._options.per_example or ():
            head = path.partition(".")[0]
            source = by_name if by_name.get(head) is not None else self._source
            try:
                match = Selection(source, legacy=False).require(path, "per_example")
            except OutsanValueError:
                if source is by_name or self.output is None:
                    raise
                match = Selection(self.output, legacy=False).require(path, "per_example")  # It is not kept.
            if match is not None:
                require_list(path, match.value)
                wanted.append(_identity(sanitize(match.value, copy=False, unknown="drop")))
        return {
            keys for keys, node in nodes(values) if type(node) in (list, tuple) and _identity(node) in wanted
        }

    def _within(self, call: Callable[[], Any]) -> Any:
        outer, self._nested = self._nested, True
        try:
            return call()
        finally:
            self._nested = outer

    def _compute_loss(
        self, own: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        averaged = bool(getattr(self._trainer.args, "average_tokens_across_devices", False))
        self.scored = self.scored._replace(items=kwargs.get("num_items_in_batch"), averaged=averaged)

        def call(overrides: Overrides) -> Any:
            if isinstance(inputs, MutableMapping):
                overrides.set_items(inputs, self._spare_copies(inputs))
            return own(model, inputs, *args, **kwargs)

        result = self._within(partial(restore_on_exit, call))
        if self._nested or not (isinstance(result, tuple) and len(result) == 2):
            return result
        return result[0], self._cleaned(result[1])

    def _before_forward(self, _model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._options.loss != "stock":
            kwargs = kwargs | missing_positions(self._trainer.model, kwargs)
        return args, kwargs if self._nested else kwargs | self._spare_copies(kwargs)

    def _after_forward(self, _model: nn.Module, _args: Any, output: Any) -> Any:
        if self._for_exact_loss:
            self.scored = self.scored._replace(output=output)
        # After generating, a step calls the model for the loss alone.
        return None if self._nested or self.generated else self._cleaned(output)

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._nested:
            return generate(*args, **kwargs)
        if self._tokens is not None:
            return self._tokens
        with generation_autocast(self._trainer, self._trainer.model, (*args, *kwargs.values())):
            self.output = self._within(partial(generate, *args, **kwargs | self._spare_copies(kwargs)))
        self.generated = True
        return self.output

    def _cleaned(self, output: Any) -> Any:
        if self._for_exact_loss:
            self.scored = self.scored._replace(output=output)
        if self._loss_only and self._options.loss != "exact":
            return output
        cleaned = cleaning.safe_output(output, self._ignored, self._options)
        if not self.generated:
            self.output = output
            self._source = dict(cleaned.items()) if isinstance(cleaned, dict) else cleaned
        return cleaned

    def _spare_copies(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Copies for the model to edit of all that `compute_metrics` may get."""
        names = {*self._trainer.label_names, "labels", main_input(self._trainer)}
        return {
            name: value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
            for name, value in inputs.items()
            if name in names
        }


def _identity(tree: Plain) -> Any:
    """The entries of a container, with each tensor replaced by its place in memory."""
    entries = list(tree.values() if isinstance(tree, dict) else tree)
    return map_leaves(
        lambda leaf: (leaf.data_ptr(), leaf.shape) if isinstance(leaf, Tensor) else id(leaf), entries
    )


def _refuse_context_parallelism(*_: Any, **__: Any) -> Any:
    raise OutsanValueError(
        "Under context parallelism each rank holds only a part of each sequence, so outsan cannot give "
        "predictions. Evaluate with prediction_loss_only=True, or without context parallelism."
    )


def _is_cut(returned: Any, output: Any, rows: int) -> bool:
    """Whether Trainer took a bare tensor for a tuple: it drops a row as the loss, or unwraps a lone one."""
    if not (isinstance(output, Tensor) and isinstance(returned, Tensor) and output.ndim):
        return False
    # With several rows per example, as for flattened tokens or pairs, the first is lost just the same.
    cuts = (output[1:], *output[-1:]) if rows <= len(output) <= 2 else (output[1:],)
    return any(returned.shape == cut.shape and returned.data_ptr() == cut.data_ptr() for cut in cuts)
