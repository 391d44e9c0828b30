"""A model's outputs, gradients and greedy tokens on one batch, and how they differ from the baseline's."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from outsan.errors import OutsanError
from outsan.plain.compare import compare
from outsan.testing.tasks import task_of
from outsan.undo import Overrides
from outsan.versions import tracing
from outsan.versions.results import Discrepancy, Incomparable, Kind, Result, one_line
from outsan.versions.tracing import TOLERANCE, Trace

_NEW_TOKENS = 6
_PROMPT_TOKENS = 16
# Gradients are sums of terms that cancel, so they keep a digit less than outputs do.
_GRADIENT_TOLERANCE = 10 * TOLERANCE


@dataclass
class Behaviour:
    """What the baseline did with `batch`. A part that it could not do is None."""

    batch: dict[str, Any]
    trace: Trace
    gradients: dict[str, Tensor] | None = None
    generated: dict[str, Tensor] | None = None


def record(model: nn.Module, batch: dict[str, Any], result: Result, *, gradients: bool = True) -> Behaviour:
    """Run the baseline. Its forward pass has to work, and the rest is left out with a note if it does not."""
    behaviour = Behaviour(batch, tracing.trace(model, batch))
    result.compared.append("outputs")

    def attempt(name: str, function: Callable[[Any, Any], dict[str, Tensor]]) -> dict[str, Tensor] | None:
        try:
            values = function(model, batch)
        except Exception as error:
            result.notes.append(
                f"{name.capitalize()} are not compared, as the baseline raised {one_line(error)}"
            )
            return None
        result.compared.append(name)
        return values

    if gradients and "loss" in behaviour.trace.outputs:
        behaviour.gradients = attempt("gradients", _gradients)
    if _generator(model) is not None:
        behaviour.generated = attempt("greedy tokens", _generate)
    return behaviour


def contrast(model: nn.Module, baseline: Behaviour, names: Mapping[str, str], result: Result) -> None:
    """Run the model as the baseline was run, and add to `result`. `names` holds what was renamed since."""
    batch = baseline.batch
    own = tracing.trace(model, batch)
    expected, found = baseline.trace.outputs, own.outputs
    for path in sorted(expected.keys() ^ found.keys()):
        result.notes.append(f"The output {path} is {'new' if path in found else 'no longer returned'}.")
    common = [path for path in expected if path in found]
    for path in common:
        old, new = expected[path], found[path]
        if path != "logits" and old.shape != new.shape and old.numel() == new.numel():
            result.notes.append(f"The output {path} has the shape {list(new.shape)}, not {list(old.shape)}.")
            found[path] = new.reshape(old.shape)
    messages = {path: _of_outputs(expected[path], found[path], batch) for path in common}
    if "loss" in expected and "loss" not in found:
        messages["loss"] = "is no longer returned"
    if not messages:
        raise OutsanError("the model returns none of the outputs that it returns in the baseline")
    if messages := {path: message for path, message in messages.items() if message}:
        with torch.no_grad():
            again = tracing.flatten(tracing.call(model, batch, seed=1))
        if any(_of_outputs(found[p], again[p], batch) for p in ("loss", "logits") if p in found):
            raise Incomparable("the model is random even in evaluation mode, and releases draw differently")
        cause = next((each.cause for each in result.differences if each.kind == "weight"), None)
        cause = cause or _blame(model, batch, baseline.trace, own, names, list(messages))
        result.differences += [Discrepancy("output", *item, cause) for item in messages.items()]
    result.compared.append("outputs")

    if baseline.gradients is not None and "loss" in found:
        gradients = {names.get(name, name): value for name, value in _gradients(model, batch).items()}
        report(result, "gradient", of_gradients(baseline.gradients, gradients, result), "the backward pass")
        result.compared.append("gradients")
    if baseline.generated is not None:
        if _generator(model) is None:
            raise OutsanError("the model can no longer generate")
        report(result, "tokens", _of_tokens(baseline.generated, _generate(model, batch)), "generate")
        result.compared.append("greedy tokens")


def report(result: Result, kind: Kind, messages: Mapping[str, str], cause: str) -> None:
    """Add the first of `messages` as a difference. `cause` holds unless the forward pass already differs."""
    if messages:
        path, message = next(iter(messages.items()))
        more = f"; {len(messages) - 1} more differ" if len(messages) > 1 else ""
        earlier = [each for each in result.differences if each.kind in ("weight", "output")]
        if kind == "tokens":  # Another loss does not explain other tokens.
            earlier = [each for each in earlier if each.path != "loss"]
        if earlier and kind != "update":
            cause = earlier[0].cause
        result.differences.append(Discrepancy(kind, path, message + more, cause))


def describe(expected: Tensor, found: Tensor, *, rtol: float, atol: float) -> str:
    """How two tensors differ, or nothing if they agree."""
    return "; ".join(each.message for each in compare(expected, found, rtol=rtol, atol=atol).differences)


def magnitude(tensor: Tensor) -> float:
    """The largest absolute value that is finite."""
    low, high = map(float, tensor.aminmax())
    return max(-low, high) if math.isfinite(high - low) else float(tensor.abs().nan_to_num(0, 0).max())


def _of_outputs(expected: Tensor, found: Tensor, batch: Mapping[str, Any]) -> str:
    expected, found = tracing.unpadded(expected, batch), tracing.unpadded(found, batch)
    return describe(expected, found, rtol=TOLERANCE, atol=TOLERANCE * tracing.typical(expected))


def _blame(
    model: nn.Module, batch: Any, baseline: Trace, own: Trace, names: Mapping[str, str], paths: list[str]
) -> str:
    if module := tracing.first_module(model, batch, baseline, own, names):
        return f"the module {module} ({type(model.get_submodule(module)).__name__})"
    if paths == ["loss"]:
        return f"the loss, as {type(model).__name__} computes it"
    return f"the forward pass of {type(model).__name__}, at no single module"


@contextmanager
def without_cache(model: nn.Module) -> Iterator[None]:
    """In evaluation mode, models make a cache that training lacks, and some cut the graph there."""
    configs = [getattr(module, "config", None) for module in model.modules()]
    with Overrides() as undo:
        for config in configs:
            if getattr(config, "use_cache", None) is True:
                undo.set(config, use_cache=False)
        yield


def _gradients(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Tensor]:
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    with without_cache(model):
        output = tracing.call(model, batch)
    values = torch.autograd.grad(output["loss"].sum(), list(trainable.values()), materialize_grads=True)
    return {name: value.to_dense().cpu() for name, value in zip(trainable, values, strict=True)}


def of_gradients(
    expected: Mapping[str, Tensor], found: Mapping[str, Tensor], result: Result
) -> dict[str, str]:
    """How each gradient differs, from the last weight to the first, as the backward pass reaches them."""
    names = [name for name in reversed(list(expected)) if name in found]
    names = [name for name in names if expected[name].shape == found[name].shape and expected[name].numel()]
    if missing := len(expected) - len(names):
        result.notes.append(
            f"{missing} of {len(expected)} gradients are not compared, as those weights have another layout."
        )
    largest = {name: magnitude(expected[name]) for name in names}
    # A gradient that is zero in theory, as that of a key's bias is, holds only the rounding of larger ones.
    floor = max(largest.values(), default=0) / 100
    limits = {name: _GRADIENT_TOLERANCE * max(largest[name], floor) for name in names}
    messages = {name: describe(expected[name], found[name], rtol=0, atol=limits[name]) for name in names}
    return {name: message for name, message in messages.items() if message}


def _generator(model: nn.Module) -> Any:
    """The transformers model inside `model`, if it generates. In 4.x, masked models claim to."""
    inner: Any = next((module for module in model.modules() if hasattr(type(module), "can_generate")), None)
    if inner is None or not inner.can_generate() or not hasattr(inner, "generate"):
        return None
    try:
        return inner if task_of(inner) in ("causal", "seq2seq", "image-text", "speech") else None
    except OutsanError:
        return None


def _generate(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """The greedy tokens, and at each step how far the best score was ahead of the second."""
    unwanted = ("labels", "decoder_input_ids", "decoder_attention_mask", "position_ids", "num_items_in_batch")
    inputs = {key: value for key, value in batch.items() if key not in unwanted}
    if "input_ids" in inputs and inputs.keys() <= {"input_ids", "attention_mask"}:
        # A training batch is padded on the wrong side, and may leave no position free.
        ids = inputs["input_ids"][0]
        ids = ids[inputs["attention_mask"][0] != 0] if "attention_mask" in inputs else ids
        inputs = {"input_ids": ids[None, :_PROMPT_TOKENS]}
        if "attention_mask" in batch:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    torch.manual_seed(0)
    output = _generator(model).generate(
        **copy.deepcopy(inputs),
        min_new_tokens=_NEW_TOKENS,
        max_new_tokens=_NEW_TOKENS,
        do_sample=False,
        num_beams=1,
        return_dict_in_generate=True,
        output_scores=True,
    )
    scores = torch.stack(output["scores"], dim=1).float().cpu()
    best = scores.topk(2).values
    lead = (best[..., 0] - best[..., 1]) / (best[..., 0].abs() + tracing.typical(scores))
    return {"tokens": output["sequences"][:, -scores.shape[1] :].cpu(), "lead": lead}


def _of_tokens(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> dict[str, str]:
    rows = zip(expected["tokens"].tolist(), found["tokens"].tolist(), expected["lead"], strict=True)
    for row, (old, new, lead) in enumerate(rows):
        step = next((step for step, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), None)
        # Rounding may break a tie either way, and all that follows then differs.
        if old != new and (step is None or lead[step] > 2 * TOLERANCE):
            return {f"sequences.{row}": f"{old} against {new}"}
    return {}
