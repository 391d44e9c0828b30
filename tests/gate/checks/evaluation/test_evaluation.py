"""The findings about evaluation, each beside what the unpatched Trainer really does."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import transformers

import outsan
from outsan.gate.checks.memory.predictions import free_on_host
from outsan.testing import tiny_model
from tests.gate.toys import Tagger, apply, collate, examples, found, similarities, trainer_for

CRASHES = (TypeError, AttributeError, RuntimeError, ValueError)


class Wrapper(torch.nn.Module):
    """Hides the config, and with it the keys that Trainer would ignore."""

    def __init__(self):
        super().__init__()
        self.inner = tiny_model("llama")

    def forward(self, input_ids, labels):
        output = self.inner(input_ids=input_ids, labels=labels)
        return {"loss": output.loss, "logits": output.logits, "memory": transformers.DynamicCache()}


def test_a_sound_trainer_is_clean(tmp_path):
    report = outsan.check(trainer_for(tiny_model("llama"), tmp_path))
    assert (report.ok, report.findings, report.skipped) == (True, (), {})
    assert report.tried == ("forward", "backward", "evaluate")


@pytest.mark.filterwarnings("ignore::outsan.OutsanWarning")
@pytest.mark.parametrize(
    ("build", "code", "path"),
    [
        (Wrapper, "unsupported-output", "memory"),
        (lambda: Tagger(lambda hidden: {"layers": (hidden, None)}), "unsupported-output", "layers.1"),
        (lambda: Tagger(lambda hidden: {"count": 3}), "unsupported-output", "count"),
        (lambda: Tagger(lambda hidden: {"maps": similarities(hidden)["maps"]}), "ragged-output", "maps"),
    ],
)
def test_a_crash_is_found_and_the_printed_fix_ends_it(tmp_path, build, code, path):
    trainer = trainer_for(build(), tmp_path)
    report = outsan.check(trainer)
    assert found(report) == [(code, "error", path)]
    assert f"<-- {code}" in str(report)
    with pytest.raises(CRASHES) as crash:
        trainer.evaluate()
    assert type(crash.value).__name__ in report.findings[0].message

    apply(report.findings[0], trainer)
    assert outsan.check(trainer).findings == ()
    assert trainer.evaluate()["eval_loss"] > 0


class Choosy(transformers.Trainer):
    def prediction_step(self, *args, **kwargs):
        loss, predictions, labels = super().prediction_step(*args, **kwargs)
        return loss, predictions[0], labels


@pytest.mark.parametrize(
    "remedy",
    [
        {"cls": Choosy},
        {"preprocess_logits_for_metrics": lambda predictions, labels: predictions[0].argmax(-1)},
        {"arguments": {"prediction_loss_only": True}},
        {"eval_dataset": examples([4] * 7)},
    ],
)
def test_a_trainer_that_copes_is_not_blamed(tmp_path, remedy):
    trainer = trainer_for(Tagger(similarities), tmp_path, **remedy)
    assert outsan.check(trainer).findings == ()
    assert trainer.evaluate()["eval_loss"] > 0


def test_says_when_only_predict_would_fail(tmp_path):
    trainer = trainer_for(Tagger(similarities), tmp_path, compute_metrics=None)
    assert "predict fails" in outsan.check(trainer).findings[0].message
    trainer.evaluate()
    with pytest.raises(RuntimeError):
        trainer.predict(examples())


def test_shapes_are_sought_all_over_the_dataset(tmp_path):
    trainer = trainer_for(
        Tagger(similarities), tmp_path, eval_dataset=examples([4] * 300 + [6] * 50 + [4] * 50)
    )
    assert found(outsan.check(trainer)) == [
        ("ragged-output", "error", "scores"),
        ("ragged-output", "error", "maps"),
    ]


def test_every_eval_set_is_checked(tmp_path):
    sets = {"even": examples([4] * 4), "uneven": examples()}
    assert not outsan.check(trainer_for(Tagger(similarities), tmp_path, eval_dataset=sets)).ok


def test_a_broadcast_dimension_is_a_warning(tmp_path):
    model = Tagger(lambda hidden: {"scores": similarities(hidden)["scores"]})
    trainer = trainer_for(model, tmp_path, eval_dataset=examples([3, 3, 1, 1]))
    assert found(outsan.check(trainer)) == [("ragged-output", "warning", "scores")]
    last = trainer.predict(trainer.eval_dataset).predictions[1][-1, 0]
    assert last.tolist() == [last[0]] * 3


def test_rows_that_are_not_examples(tmp_path):
    trainer = trainer_for(Tagger(lambda hidden: {"router": hidden.flatten(0, 1)}), tmp_path)
    report = outsan.check(trainer)
    assert found(report) == [("non-batch-output", "warning", "router")]
    tokens = sum(batch["input_ids"].numel() for batch in trainer.get_eval_dataloader())
    assert len(trainer.predict(examples()).predictions[1]) < tokens

    apply(report.findings[0], trainer)
    assert outsan.check(trainer).findings == ()
    assert len(trainer.predict(examples()).predictions[1]) == tokens


def test_labels_that_are_a_list_of_examples(tmp_path):
    class Detector(Tagger):
        def forward(self, input_ids, labels):
            return super().forward(input_ids, input_ids)

    def collate_boxes(rows):
        return collate(rows) | {"labels": [{"boxes": torch.zeros(len(row["input_ids"]), 4)} for row in rows]}

    report = outsan.check(trainer_for(Detector(), tmp_path, data_collator=collate_boxes))
    assert found(report) == [("non-batch-output", "warning", "labels")]


@pytest.mark.filterwarnings("ignore:The loss is the trainer's own")
def test_edited_labels(tmp_path):
    class Editor(Tagger):
        def forward(self, input_ids, labels):
            labels[labels == -100] = 0
            return super().forward(input_ids, labels)

    trainer = trainer_for(Editor(), tmp_path)
    report = outsan.check(trainer)
    assert found(report) == [("input-mutated", "warning", "labels")]
    (finding,) = report.findings
    assert (finding.file, finding.line) == (__file__, Editor.forward.__code__.co_firstlineno + 1)
    assert (trainer.predict(examples()).label_ids == 0).any()

    apply(finding, trainer)
    assert outsan.check(trainer).findings == ()
    assert not (trainer.predict(examples()).label_ids == 0).any()


def test_a_failure_that_patch_cannot_fix_points_at_the_users_line(tmp_path):
    def preprocess(logits, labels):
        raise KeyError("mine")

    (finding,) = outsan.check(
        trainer_for(Tagger(), tmp_path, preprocess_logits_for_metrics=preprocess)
    ).findings
    assert (finding.code, finding.severity) == ("eval-step", "error")
    assert (finding.file, finding.line) == (__file__, preprocess.__code__.co_firstlineno + 1)
    assert "KeyError: 'mine'" in finding.message


def test_generate_returning_an_object(tmp_path):
    model = tiny_model("t5")
    model.generation_config.return_dict_in_generate = True
    arguments = {"predict_with_generate": True, "generation_max_length": 4}
    trainer = trainer_for(model, tmp_path, transformers.Seq2SeqTrainer, arguments=arguments)
    report = outsan.check(trainer)
    assert found(report) == [("unsupported-output", "error", "")]
    with pytest.raises(AttributeError, match="shape"):
        trainer.evaluate()
    apply(report.findings[0], trainer)
    assert outsan.check(trainer).findings == ()


class Vast(torch.utils.data.Dataset):
    def __init__(self):
        self.reads = itertools.count()

    def __len__(self):
        return 10**13

    def __getitem__(self, index):
        next(self.reads)
        return examples([5])[0]


def test_memory_is_projected_from_a_few_examples_of_any_number(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = Vast()
    trainer = trainer_for(Tagger(), tmp_path, train_dataset=dataset, eval_dataset=dataset)
    report = outsan.check(trainer)
    assert found(report) == [("eval-memory", "error", "")]
    assert f"{10**13 * 5 * (32 * 4 + 8) / 2**40:.1f} TiB" in report.findings[0].message
    assert next(dataset.reads) <= 64

    outsan.patch(trainer, spill="predictions")
    (finding,) = outsan.check(trainer).findings
    assert finding.message.endswith("predictions.")  # No disk has the room either.


def test_predictions_that_fit_on_the_disk_are_spilled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=20_000))
    trainer = trainer_for(Tagger(), tmp_path)
    assert outsan.check(trainer).findings == ()

    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    (finding,) = outsan.check(trainer).findings
    assert (finding.code, finding.severity) == ("eval-memory", "error")
    assert "each of the 8 ranks" in finding.message
    apply(finding, trainer)
    assert outsan.check(trainer).findings == ()


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 2**32}),
        ("0::/slurm/job/step", {"slurm/job/memory.max": 2**32, "slurm/job/step/memory.max": "max"}),
        ("5:cpu,cpuacct:/other\n4:memory:/docker/a1", {"memory/memory.limit_in_bytes": 2**32}),
    ],
    ids=["version 2", "nested", "version 1"],
)
def test_a_control_group_limits_the_memory(tmp_path, monkeypatch, groups, files):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**40))
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=2**30))
    assert free_on_host(tmp_path) == 2**40
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert free_on_host(tmp_path) == 3 * 2**30


def test_a_model_by_itself():
    report = outsan.check(Tagger(lambda hidden: {"count": 3}), collate(examples()))
    assert found(report) == [("unsupported-output", "error", "count")]
    assert list(report.skipped) == ["ragged-output", "generate-dtype", "eval-memory"]


def test_batches_of_two_shapes_are_made_up_for_a_transformers_model():
    assert outsan.check(tiny_model("llama")).findings == ()
    report = outsan.check(tiny_model("llama", output_attentions=True))
    assert found(report) == [("ragged-output", "error", "attentions")]


@pytest.mark.parametrize("batch", [torch.ones(2, 3), (torch.ones(2, 3),), {"input": torch.ones(2, 3)}])
def test_any_module_with_any_form_of_batch(batch):
    report = outsan.check(torch.nn.Linear(3, 1), batch)
    assert report.findings == ()
    assert "train-step" not in report.skipped


def test_what_cannot_run_is_skipped(tmp_path):
    assert "no batch" in outsan.check(Tagger()).skipped["train-step"]
    report = outsan.check(trainer_for(Tagger(), tmp_path, train_dataset=None, eval_dataset=None))
    assert report.skipped["train-step"] == "the trainer has no train_dataset"
    assert report.skipped["ragged-output"] == "the trainer has no eval_dataset"


def test_refuses_bad_input(tmp_path):
    for arguments, message in [
        (("llama",), "not a str.*tiny_model"),
        ((Tagger(), "text"), "batch is a str"),
        ((trainer_for(Tagger(), tmp_path), {}), "its own data"),
    ]:
        with pytest.raises(outsan.OutsanError, match=message):
            outsan.check(*arguments)
