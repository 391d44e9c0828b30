"""A folder of predictions: resuming, refusing, and the stored format."""

import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import threading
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
from outsan.predictions.folder import Folder
from tests.collect.test_spill import files_limited_to
from tests.predictions import released
from tests.predictions.test_values import assert_close, on_the_left
from tests.ranks import run_on_ranks
from tests.same import assert_same
from tests.trainer import models
from tests.trainer.test_same_as_stock import GENERATE
from tests.trainers import collate, llama, make_trainer, texts

DATA = [each | {"text": f"text {number}"} for number, each in enumerate(texts([3, 5, 4, 7, 6] * 6))]
SHARD = 4


def predict(folder, batch_size=2, model=None, data=DATA, on_batch=None, trainer=None, **options):
    """`on_batch` gets the `input_ids` of each forward, and `trainer` holds more arguments for the trainer."""
    model = model or llama()
    if on_batch:
        model.register_forward_pre_hook(lambda _, __, inputs: on_batch(inputs["input_ids"]), with_kwargs=True)
    args = {"per_device_eval_batch_size": batch_size, "remove_unused_columns": True}
    before, writing._EXAMPLES = writing._EXAMPLES, SHARD
    try:
        trainer = make_trainer(model, data, args=args, **trainer or {})
        return outsan.predict(trainer, folder=folder, **{"columns": "text"} | options)
    finally:
        writing._EXAMPLES = before


def assert_whole(found):
    expected = predict(None)
    assert found.column("text") == [each["text"] for each in DATA]
    for name in ("logits", "loss", "labels"):
        assert_close(found.column(name), expected.column(name))


def stop_at(position, error=KeyboardInterrupt):
    def stop(rows):
        wanted = DATA[position]["input_ids"]
        if any(torch.equal(row[: len(wanted)], wanted) for row in rows):
            raise error

    return stop


def only_single_examples(rows):
    """A single example is also run twice in one batch, to measure."""
    assert (rows == rows[0]).all()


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
    assert_whole(predict(unfinished, 3, on_batch=stop_at(7)))
    assert stored(unfinished) == list(range(30))
    assert_whole(predict(unfinished, on_batch=only_single_examples))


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
    batches, start = [], time.monotonic()
    monkeypatch.setattr(writing.time, "monotonic", lambda: start + 25 * len(batches))
    predict(tmp_path, 3, data=DATA[:9], on_batch=lambda rows: batches.extend([rows] * (len(rows) == 3)))
    assert [path.name[:15] for path in sorted(tmp_path.glob("shard-*"))] == [
        f"shard-{at:09}" for at in (0, 3, 6)
    ]


def on_ranks(folder, batch_size, failing_at=None):
    def collator(examples):
        stop_at(failing_at, ZeroDivisionError)([each["input_ids"] for each in examples])
        return collate(examples)

    if failing_at is None:
        return predict(folder, batch_size).column("text")
    with pytest.raises(ZeroDivisionError):
        predict(folder, batch_size, trainer={"data_collator": collator})
    return dist.barrier()


def test_resuming_on_other_numbers_of_ranks(unfinished):
    run_on_ranks(3, on_ranks, unfinished, 2, 25)
    assert stored(unfinished) == list(range(22))
    assert run_on_ranks(2, on_ranks, unfinished, 3) == [[each["text"] for each in DATA]] * 2
    assert stored(unfinished) == list(range(30))
    assert_whole(Predictions.load(unfinished))


MANY = DATA * 5


def until_killed(folder, batch_size, shards, line, log):
    """Write some shards, die that many lines of the code that writes later, and note each example run."""
    source, written, count = str(Path(writing.__file__).parent), 0, 0

    def trace(frame, event, _):
        nonlocal written, count
        if frame.f_code.co_filename not in (f"{source}/folder.py", f"{source}/writing.py"):
            return None
        written += event == "return" and frame.f_code is Folder.write.__code__
        count += written >= shards
        return os.kill(os.getpid(), signal.SIGKILL) if count == line else trace

    def note(examples):
        if len(examples) == batch_size:
            with log.open("a") as file:
                file.write("." * batch_size)

    torch.set_num_threads(1)
    if not dist.is_initialized() or dist.get_rank() == 0:
        sys.settrace(trace)
        threading.settrace(trace)
    predict(folder, batch_size, data=MANY, on_batch=note)


def kill(ranks, *arguments):
    if ranks > 1:  # Once the first rank has died, `run_on_ranks` kills the others wherever they are.
        with pytest.raises(EOFError):
            run_on_ranks(ranks, until_killed, *arguments)
        return
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.trainer"])
    process = context.Process(target=until_killed, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.newest
@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGKILL")
def test_runs_that_are_killed_at_random_moments(tmp_path):
    draw, folder, before = random.Random(0), tmp_path / "folder", 0
    for turn, ranks in enumerate([1, 1, 1, 2, 1, 3, 1]):
        batch_size, shard = ((4, 4), (3, 6))[turn % 2]
        shards, log = int(turn > 1), tmp_path / f"log {turn}"
        log.touch()
        kill(ranks, folder, batch_size, shards, draw.randrange(1, 80 if shards else 150), log)
        added = len(stored(folder)) - before
        # On each rank, one shard is being written while the next fills.
        assert shards * shard <= added <= len(log.read_text()) <= added + 2 * ranks * shard
        with pytest.raises(outsan.OutsanError, match=r"unfinished|no folder of predictions"):
            Predictions.load(folder)
        before += added
    found, expected = predict(folder, data=MANY), predict(None, data=MANY)
    assert not list(folder.glob(".outsan-unfinished*"))
    assert stored(folder) == list(range(len(MANY)))
    for name in ("logits", "loss", "labels"):
        assert_close(found.column(name), expected.column(name))


def test_a_model_that_reuses_its_output_tensor(tmp_path):
    model, buffer = llama(), torch.empty(10_000)
    model.lm_head.register_forward_hook(
        lambda _, __, output: buffer[: output.numel()].view_as(output).copy_(output)
    )
    assert_whole(predict(tmp_path, 5, model=model, data=DATA))
    unmasked = [{"input_ids": each["input_ids"], "text": ""} for each in DATA[:4]]  # These are run alone.
    found, expected = (predict(None, model=each, data=unmasked) for each in (model, llama()))
    assert_close(found.column("logits"), expected.column("logits"))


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


def with_a_failing_write(folder, failing, error, **options):
    """The shard that starts at position `failing` cannot be written."""

    def write(self, manifest, tensors, structures):
        if failing in tensors["positions"]:
            raise error("no shard")
        working(self, manifest, tensors, structures)

    working, Folder.write = Folder.write, write
    try:
        with pytest.raises(error, match="no shard"):
            predict(folder, **options)
    finally:
        Folder.write = working
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("outsan")]


@pytest.mark.newest
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("failing", [2, 14, 29], ids=["first", "middle", "last"])
def test_a_failing_background_write_is_raised_on_every_rank(tmp_path, ranks, failing):
    arguments = tmp_path, failing, MemoryError
    run_on_ranks(2, with_a_failing_write, *arguments) if ranks > 1 else with_a_failing_write(*arguments)
    assert failing not in stored(tmp_path)
    assert_whole(predict(tmp_path))
    assert stored(tmp_path) == list(range(30))


@pytest.mark.skipif(sys.platform == "win32", reason="has no such limit")
def test_a_full_disk_is_reported_beside_an_earlier_error(unfinished):
    with (
        files_limited_to(1000),
        pytest.warns(outsan.OutsanWarning, match=r"Cannot write shard.*followed a ZeroDivisionError"),
        pytest.raises(ZeroDivisionError),
    ):
        predict(unfinished, on_batch=stop_at(12, ZeroDivisionError))
    assert stored(unfinished) == list(range(10))


def test_the_model_runs_on_while_a_shard_is_written(tmp_path, monkeypatch):
    def write(*arguments):
        waited.append(later_batch.wait(30))
        working(*arguments)

    def on_batch(rows):
        if len(rows) == 3 and torch.equal(rows[0, :5], DATA[6]["input_ids"]):
            later_batch.set()

    working, later_batch, waited = Folder.write, threading.Event(), []
    monkeypatch.setattr(Folder, "write", write)
    assert predict(tmp_path, 3, data=DATA[:9], on_batch=on_batch).complete
    assert waited == [True, True]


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


def truncating(examples):
    return {name: value[:, :6] for name, value in collate(examples).items()}


def without_the_first_labels(examples):
    batch = collate(examples)
    batch["labels"][:, :2] = -100
    return batch


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("collator", "names"),
    [
        (truncating, "'label_count', 'labels', 'logits', 'loss'"),
        (without_the_first_labels, "'labels', 'loss'"),
    ],
)
def test_a_changed_collator_is_refused(unfinished, collator, names, finished):
    if finished:
        predict(unfinished)
    before = contents(unfinished)
    with pytest.raises(ValueError, match=rf"example \d+ differs in .*{names}\. The collator"):
        predict(unfinished, trainer={"data_collator": collator})
    assert contents(unfinished) == before


def test_a_collator_that_only_pads_otherwise_resumes(unfinished):
    assert_whole(predict(unfinished, trainer={"data_collator": on_the_left}))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda logits: logits.softmax(-1), lambda logits: (logits / 2).softmax(-1)),
        (lambda logits: logits.argmax(-1), lambda logits: logits.argmin(-1)),
        (lambda logits: {"top": logits.amax(-1)}, lambda logits: {"best": logits.amax(-1)}),
    ],
    ids=["temperature", "tokens", "names"],
)
def test_changed_preprocessing_is_refused(tmp_path, first, second):
    def run(function):
        keywords = {"preprocess_logits_for_metrics": lambda logits, _: function(logits)}
        return predict(tmp_path, data=DATA[:6], trainer=keywords, keep="logits")

    assert_same(list(run(first)), list(run(first)))
    with pytest.raises(ValueError, match="differs in 'predictions"):
        run(second)


@pytest.mark.newest
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_other_weights_are_refused_when_they_are_offloaded(tmp_path, dtype):
    from accelerate import dispatch_model

    def run(scale):
        model = llama().to(dtype)
        model.lm_head.weight.data *= scale
        dispatch_model(model, {"model": "cpu", "lm_head": "disk"}, offload_dir=tmp_path / str(scale))
        trainer = make_trainer(model, DATA[:6], args={"remove_unused_columns": True})
        assert model.lm_head.weight.is_meta
        return outsan.predict(trainer, folder=tmp_path / "predictions")

    assert_same(list(run(1)), list(run(1)))
    with pytest.raises(ValueError, match="made with other offloaded or packed weights"):
        run(1.01)


def test_random_values_are_confirmed_with_a_fixed_seed(tmp_path):
    def run(scale, noise=1):
        def sample(logits, _):
            return {"noise": noise * torch.rand(len(logits), 3), "top": scale * logits.amax(-1)}

        return predict(
            tmp_path, data=DATA[:6], trainer={"preprocess_logits_for_metrics": sample}, keep="logits"
        )

    assert_same(list(run(1)), list(run(1)))
    with pytest.raises(ValueError, match=r"'predictions\.noise' that are drawn at random.*new folder"):
        run(1, noise=2)
    with pytest.raises(ValueError, match=r"differs in 'predictions\.top'\."):
        run(2)


@pytest.mark.parametrize("generating", [False, True])
def test_rounding_in_bfloat16_is_no_change(tmp_path, generating):
    def run(collator=collate):
        args = (GENERATE if generating else {}) | {"per_device_eval_batch_size": 7}
        trainer = make_trainer(model, cls=transformers.Seq2SeqTrainer, args=args, data_collator=collator)
        return outsan.predict(trainer, folder=tmp_path)

    model = models.t5().bfloat16()
    assert_same(list(run()), list(run()))
    with pytest.raises(ValueError, match="differs in"):
        run(lambda examples: collate(examples) | {"labels": collate(examples)["labels"].clamp(max=9)})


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
    assert_whole(predict(tmp_path, data=Noisy(DATA), on_batch=only_single_examples))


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


@pytest.mark.parametrize("commit", released.COMMITS)
def test_an_unfinished_folder_of_an_earlier_release_resumes(tmp_path, commit):
    folder = released.copy_of(commit, tmp_path)
    before, old = contents(folder), Predictions.load(folder, partial=True)
    done = stored(folder)
    assert 0 < len(done) < 7
    found = released.predict(folder)
    assert contents(folder).items() > before.items()
    assert stored(folder) == list(range(7))
    assert_same([found[at] for at in done], [old[at] for at in done])
    for example, values in zip(released.DATA, found, strict=True):
        direct = released.Bigram()(example["input_ids"][None], labels=example["labels"][None])
        assert_close([values["logits"], values["loss"]], [direct["logits"][0], direct["loss"]])
        assert values["text"] == example["text"]


@pytest.mark.newest
def test_the_reader_in_the_manual(tmp_path):
    names, page = {}, Path(__file__).parents[2] / "docs" / "formats.md"
    exec(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1], names)
    for folder, expected in ((tmp_path, predict(tmp_path)), (SAMPLE, Predictions.load(SAMPLE))):
        assert_same(dict(sorted(names["read_folder"](folder).items())), dict(enumerate(expected)))


def test_a_later_format_is_refused(tmp_path):
    manifest = json.loads((SAMPLE / "predictions.json").read_text())
    (tmp_path / "predictions.json").write_text(json.dumps(manifest | {"format": 2}))
    with pytest.raises(outsan.OutsanError, match=r"format 2\. Upgrade"):
        Predictions.load(tmp_path)
