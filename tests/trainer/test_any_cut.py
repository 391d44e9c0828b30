"""However the data is cut into batches and ranks, the result is that of the examples run one at a time.

The model builds each field in a known way from values that ignore padding, so the oracle needs no rule of its
own. Rows, layers and tokens all number 1 to 3, so their sizes often agree by chance.
"""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import outsan
from tests.ranks import run_on_ranks
from tests.trainers import OWN_LOSS, collate, grouped, make_trainer

# Each is given the tokens, in which 0 is padding, and a size. No two examples have a token in common.
FIELDS = {
    "tokens": lambda ids, size: ids[:, :, None].expand(-1, -1, size),
    "vector": lambda ids, size: ids[:, :1] + torch.arange(size),
    "squeezed": lambda ids, size: ids[:, :1].squeeze(),
    "layers": lambda ids, size: tuple(ids[:, :1] + layer + torch.arange(size) for layer in range(size)),
    "listed": lambda ids, size: tuple(row[:1] + torch.arange(size) for row in ids),
    "layers first": lambda ids, size: ids[None, :, :1] + torch.arange(size)[:, None, None],
    "repeated": lambda ids, size: ids[:, 0].repeat_interleave(size),
    "flattened": lambda ids, size: ids.flatten(),
    "packed": lambda ids, size: ids[ids > 0],
    "in blocks": lambda ids, size: torch.cat([ids[:, 0], -ids[:, 0]]),
    "per batch": lambda ids, size: ids[0, 0] + torch.arange(size),
}


class Model(torch.nn.Module):
    def __init__(self, names, size):
        super().__init__()
        self.names, self.size, self.weight = names, size, torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids, labels):
        return {
            "loss": self.weight * 1,
            "fields": {name: FIELDS[name](input_ids, self.size) for name in self.names},
        }


def dataset(lengths):
    rows = [100 * (number + 1) + 10 * torch.arange(length) for number, length in enumerate(lengths)]
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def predict(names, size, lengths, batch_size, grouping):
    args = {"per_device_eval_batch_size": batch_size} | (grouped() if grouping else {})
    trainer = outsan.patch(make_trainer(Model(names, size), args=args, data_collator=collate))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", OWN_LOSS)
        result = trainer.predict(dataset(lengths))
    messages = [str(each.message) for each in caught if each.category is outsan.OutsanWarning]
    return result.predictions, result.label_ids, messages


def check(found, names, size, lengths, batch_size):
    predictions, labels, messages = found
    assert all("'predictions.layers first' is joined along" in message for message in messages)
    rows = [example["input_ids"] for example in dataset(lengths)]
    assert [row[row > 0].tolist() for row in labels] == [row.tolist() for row in rows]

    for name in names:
        value, alone = predictions[name], [FIELDS[name](row[None], size) for row in rows]
        if name == "tokens":
            assert [each[each > 0].tolist() for each in value] == [each.flatten().tolist() for each in alone]
        elif name == "layers":
            np.testing.assert_array_equal(value, [torch.cat(layer) for layer in zip(*alone, strict=True)])
        elif name == "listed":
            assert [each.tolist() for each in value] == [entry.tolist() for (entry,) in alone]
        elif name == "layers first":
            np.testing.assert_array_equal(value, torch.cat(alone, 1))
        elif name == "squeezed":
            np.testing.assert_array_equal(value, torch.stack(alone))
        elif name == "flattened":
            np.testing.assert_array_equal(value[value > 0], torch.cat(alone))
        elif name == "in blocks":
            assert value[value > 0].tolist() == (-value[value < 0]).tolist() == [int(row[0]) for row in rows]
        elif name == "per batch":
            assert len(value) == size * -(-len(lengths) // batch_size)
            assert (np.diff(value.reshape(-1, size)) == 1).all()
        else:
            np.testing.assert_array_equal(value, torch.cat(alone))


@pytest.mark.parametrize("ranks", [1, 2, 3])
@settings(max_examples=40, phases=[Phase.explicit, Phase.generate])
@given(
    names=st.lists(st.sampled_from(list(FIELDS)), min_size=1, max_size=3, unique=True),
    size=st.integers(1, 3),
    lengths=st.lists(st.integers(1, 3), min_size=1, max_size=9),
    batch_size=st.integers(1, 3),
    grouping=st.booleans(),
)
@example(names=list(FIELDS), size=2, lengths=[2] * 4, batch_size=2, grouping=False)
@example(names=list(FIELDS), size=3, lengths=[3] * 7, batch_size=3, grouping=True)
@example(names=["packed"], size=1, lengths=[1, 3, 3, 1, 3], batch_size=2, grouping=False)
@example(names=["packed"], size=1, lengths=[1, 3, 2, 2], batch_size=2, grouping=True)
@example(names=["squeezed"], size=1, lengths=[1, 3, 2, 1, 3], batch_size=2, grouping=True)
@example(names=["squeezed"], size=1, lengths=[1, 3, 2, 1, 3], batch_size=1, grouping=True)
def test_the_result_is_that_of_the_examples_one_at_a_time(ranks, names, size, lengths, batch_size, grouping):
    arguments = names, size, lengths, batch_size, grouping
    for found in run_on_ranks(ranks, predict, *arguments) if ranks > 1 else [predict(*arguments)]:
        check(found, names, size, lengths, batch_size)
