"""A folder of predictions: resuming, refusing, and the stored format."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors import safe_open

import outsan
from outsan import Predictions
from outsan.predictions import writing
from tests.collect.test_spill import files_limited_to
from tests.predictions.test_values import assert_close
from tests.ranks import run_on_ranks
from tests.same import assert_same
from tests.trainers import collate, llama, make_trainer, texts
from tests.training import models
from tests.training.test_same_as_stock import GENERATE

DATA = [each | {"text": f"text {number}"} for number, each in enumerate(texts([3, 5, 4, 7, 6] * 6))]
SHARD = 4


def predict(folder, batch_size=2, model=None, data=DATA, on_batch=lambda examples: None, **options):
    def collator(examples):
        on_batch(examples)
        return collate(examples)

    args = {"per_device_eval_batch_size": batch_size, "remove_unused_columns": True}
    before, writing._EXAMPLES = writing._EXAMPLES, SHARD
    try:
        trainer = make_trainer(model or llama(), data, args=args, data_collator=collator)
        return outsan.predict(trainer, folder=folder, **{"columns": "text"} | options)
    finally:
        writing._EXAMPLES = before


def assert_whole(found):
    expected = predict(None)
    assert found.column("text") == [each["text"] for each in DATA]
    for name in ("logits", "loss", "labels"):
        assert_close(found.column(name), expected.column(name))


def stop_at(position, error=KeyboardInterrupt):
    def stop(examples):
        if any(each["input_ids"] is DATA[position]["input_ids"] for each in examples):
            raise error

    return stop


def stored(folder):
    shards = (safe_open(path, "pt") for path in folder.glob("*.safetensors"))
    return sorted(position for shard in shards for position in shard.get_tensor("positions").tolist())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".outsan-lock"}


@pytest.fixture
def unfinished(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        predict(tmp_path, on_batch=stop_at(10))
    return tmp_path


def test_an_interrupt_stores_every_finished_batch_and_the_rest_is_run_later(unfinished):
    assert stored(unfinished) == list(range(10))
    assert_whole(predict(unfinished, 3, on_batch=stop_at(9)))
    assert stored(unfinished) == list(range(30))
    assert_whole(predict(unfinished, on_batch=pytest.fail))


def test_an_unfinished_folder_is_never_taken_for_a_finished_one(unfinished):
    with pytest.raises(outsan.OutsanError, match=r"20 of its 30 examples are missing.*partial=True"):
        Predictions.load(unfinished)
    found = Predictions.load(unfinished, partial=True)
    assert (len(found), found.complete, found[9]["text"]) == (30, False, "text 9")
    for call in (
        lambda: found[10],
        lambda: list(found),
        lambda: found.column("loss"),
        lambda: found.padded("loss"),
    ):
        with pytest.raises(outsan.OutsanError, match="Example 10 is not in"):
            call()
    pytest.importorskip("pandas")
    assert found.to_pandas().index.tolist() == list(range(10))


def test_the_progress_bar_starts_at_the_stored_examples(unfinished, capsys):
    trainer = make_trainer(llama(), DATA, args={"remove_unused_columns": True, "disable_tqdm": False})
    outsan.predict(trainer, columns="text", folder=unfinished)
    assert " 10/30 " in capsys.readouterr().err


def test_a_slow_run_writes_as_it_goes(tmp_path, monkeypatch):
    counts, start = [], time.monotonic()
    monkeypatch.setattr(writing.time, "monotonic", lambda: start + 25 * len(counts))
    predict(
        tmp_path,
        3,
        data=DATA[:9],
        on_batch=lambda examples: len(examples) == 3 and counts.append(stored(tmp_path)),
    )
    assert counts == [[], [0, 1, 2], [0, 1, 2, 3, 4, 5]]


def on_ranks(folder, batch_size, failing_at=None):
    if failing_at is None:
        return predict(folder, batch_size).column("text")
    with pytest.raises(ZeroDivisionError):
        predict(folder, batch_size, on_batch=stop_at(failing_at, ZeroDivisionError))
    return dist.barrier()


def test_resuming_on_other_numbers_of_ranks(unfinished):
    run_on_ranks(3, on_ranks, unfinished, 2, 25)
    assert stored(unfinished) == list(range(22))
    assert run_on_ranks(2, on_ranks, unfinished, 3) == [[each["text"] for each in DATA]] * 2
    assert stored(unfinished) == list(range(30))
    assert_whole(Predictions.load(unfinished))


def until_killed(folder, batch_size, line, log, data=DATA):
    """Die before that line of outsan's code that deals with shards, and note each example that is run."""
    source, count = str(Path(writing.__file__).parent), 0

    def trace(frame, event, _):
        nonlocal count
        if frame.f_code.co_filename in (f"{source}/folder.py", f"{source}/writing.py"):
            count += 1
            return os.kill(os.getpid(), signal.SIGKILL) if count == line else trace
        return None

    def note(examples):
        if len(examples) == batch_size:
            with log.open("a") as file:
                file.write("." * batch_size)

    torch.set_num_threads(1)
    sys.settrace(trace)
    predict(folder, batch_size, data=data, on_batch=note)


@pytest.mark.newest
@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGKILL")
def test_a_run_that_is_killed_at_random_moments(tmp_path):
    context, draw, folder = multiprocessing.get_context("forkserver"), random.Random(0), tmp_path / "folder"
    context.set_forkserver_preload(["transformers.trainer"])
    for turn in range(5):
        before, log = len(stored(folder)) if turn else 0, tmp_path / f"log {turn}"
        log.touch()
        line = draw.randrange(150, 260) + 3 * before
        process = context.Process(target=until_killed, args=(folder, (4, 3)[turn % 2], line, log))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        # With batches of 3, a shard ends at 6 examples.
        assert len(log.read_text()) - (len(stored(folder)) - before) <= 6
        with pytest.raises(outsan.OutsanError, match="unfinished"):
            Predictions.load(folder)
    assert stored(folder)
    assert_whole(predict(folder))
    assert stored(folder) == list(range(30))


def until_the_first_rank_is_killed(folder, batch_size, line, log, data):
    until_killed(folder, batch_size, line if dist.get_rank() == 0 else -1, log, data)


@pytest.mark.newest
@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGKILL")
def test_several_ranks_that_are_killed_at_random_moments(tmp_path):
    """Once the first rank has died, `run_on_ranks` kills the others wherever they are."""
    draw, folder, data = random.Random(0), tmp_path / "folder", DATA * 5
    for turn, (ranks, batch_size, shard) in enumerate([(2, 4, 4), (3, 3, 6), (2, 3, 6)]):
        before, log = len(stored(folder)) if turn else 0, tmp_path / f"log {turn}"
        line = draw.randrange(250, 350) + 3 * before
        with pytest.raises(EOFError):
            run_on_ranks(ranks, until_the_first_rank_is_killed, folder, batch_size, line, log, data)
        added = len(stored(folder)) - before
        assert 0 < added <= len(log.read_text()) <= added + ranks * shard
        with pytest.raises(outsan.OutsanError, match="unfinished"):
            Predictions.load(folder)
    found, expected = predict(folder, data=data), predict(None, data=data)
    assert stored(folder) == list(range(len(data)))
    for name in ("logits", "loss", "labels"):
        assert_close(found.column(name), expected.column(name))


def test_a_model_that_reuses_its_output_tensor(tmp_path):
    model, buffer = llama(), torch.empty(10_000)
    model.lm_head.register_forward_hook(
        lambda _, __, output: buffer[: output.numel()].view_as(output).copy_(output)
    )
    assert_whole(predict(tmp_path, model=model))


@pytest.mark.skipif(sys.platform == "win32", reason="has no such limit")
def test_a_full_disk(unfinished):
    before = contents(unfinished)
    with (
        files_limited_to(1000),
        pytest.raises(OSError, match=r"Cannot write shard.*free some space") as caught,
    ):
        predict(unfinished)
    assert isinstance(caught.value, outsan.OutsanError)
    assert contents(unfinished) == before
    assert_whole(predict(unfinished))


@pytest.mark.parametrize("length", [0, 20, -1])
def test_a_cut_shard(tmp_path, length):
    predict(tmp_path)
    shard = sorted(tmp_path.glob("*.safetensors"))[2]
    shard.write_bytes(shard.read_bytes()[:length])
    before = contents(tmp_path)
    for call in (predict, Predictions.load):
        with pytest.raises(outsan.OutsanError, match=f"{shard.name} is damaged.*Delete it"):
            call(tmp_path)
    assert contents(tmp_path) == before
    shard.unlink()
    with pytest.raises(outsan.OutsanError, match="4 of its 30 examples are missing"):
        Predictions.load(tmp_path)
    assert_whole(predict(tmp_path))


def test_two_runs_on_one_folder(tmp_path):
    def second_run(_):
        with pytest.raises(outsan.OutsanError, match="Another run is writing"):
            predict(tmp_path)
        refused.append(True)

    refused = []
    assert_whole(predict(tmp_path, 15, on_batch=second_run))
    assert refused


def nudged():
    model = llama()
    model.model.norm.weight.data[-1] += 1e-6
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"model": nudged()}, "weights"),
        (lambda: {"data": DATA[:-1]}, "examples"),
        (lambda: {"data": DATA[::-1]}, "examples"),
        (lambda: {"data": [*DATA[:-1], DATA[-1] | {"labels": DATA[-1]["labels"].flip(0)}]}, "examples"),
        (lambda: {"data": [*DATA[:-1], DATA[-1] | {"text": "other"}]}, "examples"),
        (lambda: {"keep": ()}, "keep"),
        (lambda: {"columns": ()}, "columns"),
    ],
)
def test_a_folder_from_another_run_is_refused(unfinished, change, message):
    before = contents(unfinished)
    with pytest.raises(ValueError, match=f"made with other {message}\\. "):
        predict(unfinished, **change())
    assert contents(unfinished) == before


def test_generation_settings_count_wherever_they_are_given(tmp_path):
    trainer = make_trainer(models.t5(), cls=transformers.Seq2SeqTrainer, args=GENERATE)
    first = outsan.predict(trainer, folder=tmp_path)
    trainer.predict(texts())
    assert_same(list(outsan.predict(trainer, folder=tmp_path)), list(first))
    with pytest.raises(ValueError, match="other generation settings"):
        outsan.predict(trainer, folder=tmp_path, num_beams=2)
    trainer.model.generation_config.repetition_penalty = 2.0
    with pytest.raises(ValueError, match="other generation settings"):
        outsan.predict(trainer, folder=tmp_path)


def test_a_dataset_that_draws_random_numbers_can_be_resumed(tmp_path):
    class Noisy(list):
        def __getitem__(self, position):
            return super().__getitem__(position) | {"noise": (random.random(), torch.rand(1))}

    predict(tmp_path, data=Noisy(DATA))
    assert_whole(predict(tmp_path, data=Noisy(DATA), on_batch=pytest.fail))


@pytest.mark.parametrize("name", ["notes.txt", "predictions.json", "shard-0-a.safetensors"])
def test_someone_elses_files_are_refused_and_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for call in (predict, Predictions.load):
        with pytest.raises(outsan.OutsanError, match=f"{name}|no folder of predictions"):
            call(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_a_shard_from_other_predictions_is_refused(unfinished, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    predict(other, model=nudged())
    shutil.copy(max(other.glob("*.safetensors")), unfinished)
    with pytest.raises(outsan.OutsanError, match="belongs to other predictions"):
        predict(unfinished)


SAMPLE = Path(__file__).with_name("format-1")


def test_a_stored_folder_of_format_1():
    assert_same(
        list(Predictions.load(SAMPLE)),
        [
            {
                "loss": torch.tensor(0.5),
                "logits": torch.tensor([[1.0, 2.0]], dtype=torch.bfloat16),
                "layers": (torch.tensor([1]), torch.tensor([2])),
                "text": "naïve",
            },
            {
                "loss": torch.tensor(1.5),
                "logits": torch.tensor([[3.0, 4.0], [5.0, 6.0]], dtype=torch.bfloat16),
                "labels": {"boxes": [torch.zeros(0, 4)], "id": 7},
            },
            {"loss": torch.tensor(2.5), "text": None},
        ],
    )


def test_a_later_format_is_refused(tmp_path):
    manifest = json.loads((SAMPLE / "predictions.json").read_text())
    (tmp_path / "predictions.json").write_text(json.dumps(manifest | {"format": 2}))
    with pytest.raises(outsan.OutsanError, match=r"format 2\. Upgrade"):
        Predictions.load(tmp_path)
