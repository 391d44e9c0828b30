"""For any batches of any tiny model, a patched `predict` gives what each example gives alone."""

import copy
from collections.abc import Mapping

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import outsan
from outsan.testing import tiny_model
from outsan.testing.batches import draw_batch
from outsan.testing.configs import parts
from tests.same import assert_same
from tests.trainers import OWN_LOSS, make_trainer

CACHES = ("cache", "cache_params")
MODELS = [
    ("mistral", "causal"),
    ("gemma2", "causal"),
    ("mamba", "causal"),
    ("jamba", "causal"),
    ("t5", "seq2seq"),
    ("bert", "token-classification"),
    ("llava", "image-text"),
    ("wav2vec2", "speech"),
    ("detr", "detection"),
]


@st.composite
def shapes(draw):
    """The rows and length of each batch. Only the last may be short of rows."""
    size = draw(st.integers(1, 3))
    rows = [size] * draw(st.integers(0, 3)) + [draw(st.integers(1, size))]
    return [(count, draw(st.integers(2, 9))) for count in rows]


def split(batch):
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def collate(examples):
    columns = {key: [example[key] for example in examples] for key in examples[0]}
    return {
        key: torch.stack(values) if torch.is_tensor(values[0]) else values for key, values in columns.items()
    }


def arrays(value):
    """Every tensor in `value`, caches aside."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [array for item in value for array in arrays(item)]
    return [np.asarray(value)] if isinstance(value, torch.Tensor | np.ndarray) else []


def holds_row(found, row, alone):
    """Whether row `row` of `found` starts with `alone`, and has nothing but padding besides."""
    corner, rest = tuple(map(slice, alone.shape[1:])), found[row].copy()
    rest[corner] = -100
    return np.allclose(found[row][corner], alone[0], atol=1e-4) and (rest == -100).all()


@pytest.mark.parametrize(("model_type", "task"), MODELS)
@pytest.mark.filterwarnings(f"ignore:{OWN_LOSS}")
def test_predict_gives_every_value_of_every_example(model_type, task):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("not in this version of transformers")
    model = tiny_model(model_type, task)
    # These belong to a whole batch, or to an image, so an example alone says nothing about them.
    dropped = ["past_key_values", "loss_dict", "image_hidden_states", "image_outputs"]

    @settings(max_examples=8)
    @given(shapes(), st.booleans(), st.booleans(), st.sampled_from([None, 1, 2]))
    def holds(shapes, attentions, hidden_states, accumulation):
        for config in parts(model.config):
            config.output_attentions, config.output_hidden_states = attentions, hidden_states
        examples = [
            each for seed, shape in enumerate(shapes) for each in split(draw_batch(model, *shape, seed))
        ]
        args = {"per_device_eval_batch_size": shapes[0][0], "eval_accumulation_steps": accumulation}
        trainer = make_trainer(model, examples, args=args, data_collator=collate)
        result = outsan.patch(trainer, drop=dropped).predict(examples)

        ignored = {"loss", *dropped, *CACHES, *getattr(model.config, "keys_to_ignore_at_inference", ())}
        assert len(result.label_ids) == len(examples)
        for row, example in enumerate(examples):
            with torch.no_grad():
                output = model(**copy.deepcopy(collate([example])))
            alone = arrays([value for name, value in output.items() if name not in ignored])
            for found, expected in zip(arrays(result.predictions), alone, strict=True):
                assert len(found) == len(examples)
                assert holds_row(found, row, expected)
            if task == "detection":
                assert_same(result.label_ids[row], {name: v.numpy() for name, v in example["labels"].items()})
            else:
                assert holds_row(result.label_ids, row, example["labels"][None].numpy())

    holds()
