"""For any batches of any tiny model, a patched `predict` gives what the model gives when run directly."""

import copy

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import outsan
from matrix import oracle
from outsan.testing import tiny_model
from outsan.testing.batches import draw_batch
from outsan.testing.configs import parts
from tests.trainers import make_trainer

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


@pytest.mark.parametrize(("model_type", "task"), MODELS)
def test_predict_gives_every_value_of_every_example(model_type, task):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("not in this version of transformers")
    model = tiny_model(model_type, task)

    @settings(max_examples=8)
    @given(shapes(), st.booleans(), st.booleans(), st.sampled_from([None, 1, 2]))
    def holds(shapes, attentions, hidden_states, accumulation):
        for config in parts(model.config):
            config.output_attentions, config.output_hidden_states = attentions, hidden_states
        # One more batch, of a size of its own, shows the oracle which sequences are by example.
        batches = [draw_batch(model, *shape, seed) for seed, shape in enumerate([*shapes, (4, 2)])]
        rows = [len(batch["labels"]) for batch in batches]
        examples = [example for batch in batches[:-1] for example in split(batch)]
        args = {"per_device_eval_batch_size": rows[0], "eval_accumulation_steps": accumulation}
        trainer = make_trainer(model, examples, args=args, data_collator=collate)
        result = outsan.patch(trainer, drop="past_key_values").predict(trainer.eval_dataset)

        with torch.no_grad():
            outputs = [model(**copy.deepcopy(batch)) for batch in batches]
        ignored = {"loss", *getattr(model.config, "keys_to_ignore_at_inference", ())}
        fields = [{key: value for key, value in output.items() if key not in ignored} for output in outputs]
        labels = [{"labels": batch["labels"]} for batch in batches]
        for found, expected in ((result.predictions, fields), (result.label_ids, labels)):
            oracle.assert_same(
                oracle.leaves(found), oracle.leaves(oracle.joined(expected, rows, len(shapes)))
            )

    holds()
