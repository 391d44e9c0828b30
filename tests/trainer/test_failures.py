"""An exception on one rank reaches all, and neither it nor an interrupt leaves anything behind."""

import random
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

import outsan
from tests.collect.test_spill import files_limited_to
from tests.ranks import run_on_ranks
from tests.same import assert_same
from tests.trainer.models import Wrapped
from tests.trainer.test_patch import LOGITS, fingerprint
from tests.trainers import collate, llama, make_trainer, texts


class OwnError(RuntimeError):
    def __init__(self, code, detail):
        super().__init__(f"{detail} {code}")


class Gathering(transformers.Trainer):
    """Waits for the other ranks after the forward, as TRL's trainers do."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        result = super().compute_loss(model, inputs, *args, **kwargs)
        self.accelerator.gather_for_metrics(inputs["input_ids"][:, 0])
        return result


def fail_once_and_retry(where, call, gathering, metrics):
    calls = []

    def maybe_fail(place, value=None):
        if place == where and dist.get_rank() == 1:
            calls.append(place)
            if len(calls) == call:
                raise OwnError(7, "broken")
        return value

    class Callback(transformers.TrainerCallback):
        def on_prediction_step(self, *_, **__):
            maybe_fail("callback")

    trainer = make_trainer(
        Wrapped(lambda out: maybe_fail("forward", {"loss": out.loss, "logits": out.logits})),
        texts([4] * 8),
        cls=Gathering if gathering else transformers.Trainer,
        data_collator=lambda examples: maybe_fail("collator", collate(examples)),
        preprocess_logits_for_metrics=lambda logits, _: maybe_fail("preprocess", logits),
        compute_metrics=(lambda given: maybe_fail("metrics", {"rows": len(given.predictions)}))
        if metrics
        else None,
        callbacks=[Callback],
    )
    with pytest.raises(OwnError, match="On rank 1: OwnError: broken 7"):
        outsan.patch(trainer).evaluate()
    return trainer.evaluate().get("eval_rows")


@pytest.mark.parametrize(
    ("where", "call", "gathering", "metrics"),
    [
        ("forward", 1, False, True),
        ("forward", 2, True, True),
        ("forward", 2, False, False),
        ("collator", 1, False, True),
        ("preprocess", 2, False, True),
        ("callback", 1, True, True),
        ("callback", 2, False, True),
        ("callback", 2, False, False),
        ("metrics", 1, False, True),
    ],
)
def test_both_ranks_raise_and_a_retry_works(where, call, gathering, metrics):
    rows = run_on_ranks(2, fail_once_and_retry, where, call, gathering, metrics, timeout=60)
    assert rows == [8 if metrics else None] * 2


def unequal_steps():
    class Uneven(transformers.Trainer):
        def get_test_dataloader(self, data):
            return torch.utils.data.DataLoader(data[: 2 + 2 * dist.get_rank()], 2, collate_fn=collate)

    with pytest.raises(ValueError, match=r"Rank 0 is joining but rank 1 .*the same number of batches"):
        outsan.patch(make_trainer(llama(), cls=Uneven)).predict(texts())
    return True


def test_ranks_with_unequal_numbers_of_batches_raise():
    assert run_on_ranks(2, unequal_steps, timeout=60) == [True, True]


@pytest.mark.skipif(sys.platform == "win32", reason="has no such limit")
def test_a_limit_on_the_size_of_files_does_not_matter_without_spill():
    trainer, data = make_trainer(llama(vocab_size=8192)), texts([34] * 32)
    with files_limited_to(8 << 20):
        expected = trainer.predict(data).predictions
        assert expected.nbytes == 34 << 20
        assert (outsan.patch(trainer).predict(data).predictions == expected).all()


def interrupted_at(line, call):
    """Raise KeyboardInterrupt before that line of outsan's code. Return how many lines ran."""
    source, count = str(Path(outsan.__file__).parent), 0

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_code.co_filename.startswith(source):
            return None
        count += event == "line"
        if event == "line" and count == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
        torch.set_grad_enabled(True)
    return count


@pytest.mark.newest
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_what_an_interrupt_leaves_is_cleared_by_the_next_call_or_unpatch():
    trainer = make_trainer(llama(), texts()[:2], preprocess_logits_for_metrics=lambda logits, _: logits)
    trainer.evaluate()

    def state():
        return fingerprint(trainer), sorted(vars(trainer.accelerator)), trainer.gather_function

    unpatched = state()
    lines = interrupted_at(0, outsan.patch(trainer).evaluate)
    patched = state()
    # The last lines are those that undo the changes.
    for turn, line in enumerate([*random.Random(0).sample(range(lines), 100), *range(lines - 80, lines + 1)]):
        interrupted_at(line, outsan.patch(trainer).evaluate)
        if turn % 2:
            outsan.unpatch(trainer)
            assert state() == unpatched, line
        else:
            trainer.evaluate()
            assert state() == patched, line
            assert_same(trainer.compute_metrics.last.predictions, LOGITS[:2, :5])
