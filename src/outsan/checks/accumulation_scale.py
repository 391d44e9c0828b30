"""`accumulation-scale`: the gradient grows with `gradient_accumulation_steps` at the same total batch."""

from __future__ import annotations

from collections.abc import Iterator

from outsan.checks.report import Finding, Skipped
from outsan.checks.trial.batches import copied
from outsan.checks.trial.training import Training
from outsan.checks.wording import paste

CODE = "accumulation-scale"
# Which of these works depends on the release, so each is tried.
_FIXES = (
    "trainer.model_accepts_loss_kwargs = False  # Trainer then divides the loss itself.",
    "def compute_loss(model, inputs, *args, original=trainer.compute_loss, **options):\n"
    "    loss = original(model, inputs, *args, **options)\n"
    "    return loss / trainer.args.gradient_accumulation_steps if model.training else loss\n"
    "trainer.compute_loss = compute_loss",
)
_BY_HAND = "# Sum the loss over the labels, and divide it by num_items_in_batch."


def find(training: Training) -> Iterator[Finding]:
    steps = training.trainer.args.gradient_accumulation_steps
    if steps == 1:
        return
    useful = [(b, o) for b, o in zip(training.batches, training.outcomes, strict=False) if o.norm > 0]
    if not useful:
        raise Skipped("no training step gives a gradient")

    def norm(accumulation: int, fix: str = "") -> float:
        """The norm of the gradient that accumulates from so many copies of one batch."""
        try:
            with training.stepping() as step, copied(useful[0][0], {}) as inputs:
                paste(fix, training.trainer)
                return accumulation * step(inputs, accumulation).norm
        except Exception as error:
            raise Skipped(f"the step fails with {accumulation} accumulation steps: {error}") from error

    alone = norm(1)
    if alone > 0 and (growth := norm(steps) / alone) > 1.5:
        message = (
            f"With gradient_accumulation_steps={steps}, the gradient is {growth:.1f} times that of the same "
            "examples in one batch. Each step's mean loss is added up, and nothing divides the sum."
        )
        fix = next((fix for fix in _FIXES if 0.9 < norm(steps, fix) / alone < 1.1), _BY_HAND)
        yield Finding(CODE, "warning", "", message, fix)
