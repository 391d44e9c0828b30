"""Sets a trainer up for predicting as its own `predict` would, and restores it afterwards."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from outsan.errors import OutsanValueError
from outsan.trainer.batch_runner import preserve_attributes
from outsan.trainer.loop import pause_evaluation
from outsan.trainer.patch import options, trainer_class
from outsan.trainer.prediction_step import PredictionStep
from outsan.undo import Overrides, restore_on_exit


class _Prepared(Exception):
    """Ends Trainer's loop at its first step."""


def generation_options(trainer: Any, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """What Seq2SeqTrainer would pass to `generate`. None if the trainer does not generate."""
    args = trainer.args
    if not getattr(args, "predict_with_generate", False):
        if given:
            raise OutsanValueError(
                f"predict got {', '.join(given)}, which it would pass to generate, but this trainer does not "
                "generate. Use a Seq2SeqTrainer with predict_with_generate=True."
            )
        return None
    length = args.generation_max_length if given.get("max_new_tokens") is None else None
    defaults = {"max_length": length, "num_beams": args.generation_num_beams}
    return {name: value for name, value in (*defaults.items(), *given.items()) if value is not None}


def prepare_model(trainer: Any, overrides: Overrides) -> Any:
    """The model as the trainer's step gets it: wrapped, in its precision and in evaluation mode."""
    pause_evaluation(trainer, overrides)
    model, accelerator = trainer.model, trainer.accelerator
    for module in model.modules():
        overrides.on_exit(partial(setattr, module, "training", module.training))
    handler = trainer.callback_handler
    overrides.on_exit(partial(setattr, handler, "eval_dataloader", handler.eval_dataloader))
    overrides.set(accelerator, _dataloaders=list(accelerator._dataloaders))
    if config := getattr(model, "generation_config", None):
        overrides.preserve(config)
    # FSDP and DeepSpeed shard the model for good, so the trainer has to remember that they have.
    sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if not sharded:
        preserve_attributes(trainer, overrides)
        overrides.preserve(model)
        overrides.set(accelerator, _models=list(accelerator._models))
        if trainer.args.fp16_full_eval or trainer.args.bf16_full_eval:  # The loop casts the model in place.
            for module in model.modules():
                overrides.on_exit(partial(module._buffers.update, dict(module._buffers)))
            gradients = (weight.grad for weight in model.parameters() if weight.grad is not None)
            for weight in (*model.parameters(), *gradients):
                overrides.on_exit(partial(setattr, weight, "data", weight.data))
    prepared = restore_on_exit(partial(_model_of_first_step, trainer))
    if sharded:
        preserve_attributes(trainer, overrides)
    return prepared


def _model_of_first_step(trainer: Any, overrides: Overrides) -> Any:
    models = []

    def stop(model: Any, *_: Any, **__: Any) -> None:
        models.append(model)
        raise _Prepared

    overrides.set(trainer, prediction_step=stop)
    try:
        trainer_class().evaluation_loop(trainer, [{}], "Prediction")
    except _Prepared:
        return models[0]


def prediction_step(trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """The trainer's step, run by the `PredictionStep` that waits on the trainer, as a patched one is."""
    if options(trainer) is None:
        step = vars(trainer).pop(PredictionStep.NEXT)
        return step.run(trainer.prediction_step, model, inputs, *args, **kwargs)
    return trainer.prediction_step(model, inputs, *args, **kwargs)
