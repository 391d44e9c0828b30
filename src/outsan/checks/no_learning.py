"""`no-learning`: training would run, and change no weight."""

from __future__ import annotations

from collections.abc import Iterator

from outsan.checks.report import Finding, Skipped
from outsan.checks.trial.training import Training

CODE = "no-learning"
_UNFREEZE_ADAPTERS = (
    "# Load a saved adapter with is_trainable=True, and freeze the model before adding one. Or:\n"
    "for name, weight in model.named_parameters():\n"
    '    if "lora_" in name:\n'
    "        weight.requires_grad_(True)"
)
_NEW_OPTIMIZER = (
    "# Build the optimizer last, from the model that is trained. Or leave it to the trainer:\n"
    "trainer.optimizer = trainer.lr_scheduler = None"
)


def find(training: Training) -> Iterator[Finding]:
    weights, outcomes = dict(training.model.named_parameters()), training.outcomes
    if not any(weight.requires_grad for weight in weights.values()):
        has_adapters = any("lora_" in name for name in weights)
        fix = (
            _UNFREEZE_ADAPTERS
            if has_adapters
            else "model.requires_grad_(True)  # Or only the parts to train."
        )
        yield Finding(CODE, "error", "", "Every weight is frozen.", fix)
        return
    if not outcomes:
        raise Skipped("the training step fails")
    if all(outcome.labels == 0 for outcome in outcomes):
        fix = "# Correct the code that masks the labels. Often a response template never matches."
        yield Finding(CODE, "error", "labels", "Every label in the batches that were tried is -100.", fix)
        return
    if training.trainer is None:
        return

    moved = {name for outcome in outcomes for name, norm in outcome.norms.items() if norm != 0}
    optimizer = training.trainer.optimizer
    held = {id(weight) for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]}
    if not moved:
        # In reinforcement learning, answers with equal rewards rightly give no gradient.
        if any(outcome.norms and outcome.labels is None for outcome in outcomes):
            raise Skipped("the batches that were tried have no labels, and give a gradient of 0")
        fix = "# Look for detach(), no_grad() or a factor of 0 between the trainable weights and the loss."
        yield Finding(CODE, "error", "", "No trainable weight gets a gradient other than 0.", fix)
    elif held and not any(id(weights.get(name)) in held for name in moved):
        message = "The optimizer holds none of the weights that get a gradient."
        yield Finding(CODE, "error", "optimizer", message, _NEW_OPTIMIZER)
