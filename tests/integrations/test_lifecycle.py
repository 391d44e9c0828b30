"""A patched trainer through checkpoints, hyperparameter search and wrapped models."""

import pytest
import torch
import transformers

import outsan
from outsan.testing import tiny_model
from tests.same import assert_same
from tests.trainer.models import Wrapped
from tests.trainers import llama, make_trainer, run_directly, stack, texts


def logits_of(model):
    return stack(output.logits for output in run_directly(model, texts()))


def test_checkpoints_are_unchanged_and_training_resumes(tmp_path):
    def train(name, prepare, **resume):
        args = {
            "max_steps": 4,
            "eval_strategy": "steps",
            "eval_steps": 2,
            "save_strategy": "steps",
            "save_steps": 2,
        }
        trainer = prepare(make_trainer(llama(), args=args | {"output_dir": str(tmp_path / name)}))
        trainer.train(**resume)
        return trainer.compute_metrics.last.predictions

    expected = train("stock", lambda trainer: trainer)
    assert_same(train("patched", outsan.patch), expected)
    stock, patched = (tmp_path / name / "checkpoint-2" for name in ("stock", "patched"))
    assert {path.name for path in patched.iterdir()} == {path.name for path in stock.iterdir()}
    for name in ("model.safetensors", "config.json", "optimizer.pt"):
        assert (patched / name).read_bytes() == (stock / name).read_bytes()
    with torch.serialization.safe_globals(numpy_globals()):
        assert_same(train("resumed", outsan.patch, resume_from_checkpoint=str(patched)), expected)


def numpy_globals():
    """transformers 4.47 loads its random state with torch's default, which no longer allows NumPy's."""
    import numpy as np

    return [np._core.multiarray._reconstruct, np.ndarray, np.dtype, np.dtypes.UInt32DType]


def test_hyperparameter_search_makes_new_models():
    models = []

    def model_init():
        models.append(tiny_model("bert", "masked", output_attentions=True))
        return models[-1]

    def space(trial):
        return {"learning_rate": trial.suggest_float("learning_rate", 1e-3, 1e-1)}

    trainer = outsan.patch(make_trainer(None, model_init=model_init, args={"max_steps": 2}))
    trainer.hyperparameter_search(space, lambda metrics: metrics["eval_loss"], n_trials=2, backend="optuna")
    assert len(models) == 3
    for model, call in zip(models[1:], trainer.compute_metrics.calls, strict=True):
        assert_same(call.predictions[0], logits_of(model))
    assert [hasattr(model, "_ddp_params_and_buffers_to_ignore") for model in models] == [False, False, True]


@pytest.mark.parametrize("labels", [True, False])
@pytest.mark.parametrize("wrap", [lambda model: torch.compile(model, backend="eager"), torch.nn.DataParallel])
def test_a_wrapped_model(wrap, labels):
    trainer = make_trainer(wrap(Wrapped()), args={"label_names": ["labels"]})
    trainer.model_accepts_loss_kwargs = False  # Trainer has read the wrapper's signature, not the model's.
    predictions = outsan.patch(trainer, drop="past_key_values").predict(texts(labels=labels)).predictions
    assert_same(predictions, logits_of(llama()))


def test_generating_with_a_compiled_model():
    args = {"predict_with_generate": True, "generation_max_length": 12, "label_names": ["labels"]}
    trainer = make_trainer(
        torch.compile(llama(), backend="eager"), cls=transformers.Seq2SeqTrainer, args=args
    )
    data = texts([4] * 3)
    expected = trainer.predict(data).predictions
    assert_same(outsan.patch(trainer).predict(data, return_dict_in_generate=True).predictions, expected)
    assert "generate" not in vars(trainer.model._orig_mod)
