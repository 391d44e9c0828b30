"""A check changes nothing."""

import copy
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import outsan
from outsan.testing import example_batch, tiny_model
from tests.gate.toys import Tagger, collate, examples, similarities, trainer_for
from tests.ranks import run_on_ranks


class Restless(Tagger):
    """Changes, in a forward, everything that a model can."""

    def __init__(self, *args):
        super().__init__(*args)
        self.embed.max_norm = 1.0
        self.norm, self.calls, self.history = nn.BatchNorm1d(8), 0, []
        self.register_buffer("bank", torch.zeros(100_000))
        self.register_buffer("replaced", torch.zeros(()))

    def encode(self, input_ids):
        self.calls += 1
        self.history.append(None)
        self.bank[:8] += 1
        self.replaced = self.replaced + 1
        self.head.bias.data.mul_(0.9)
        shift = (
            self.calls + len(self.history) + self.bank[0] + self.replaced + random.random() + np.random.rand()
        )
        return self.norm(super().encode(input_ids).transpose(1, 2)).transpose(1, 2) + shift / 10


class Masking:
    """A collator with generators of its own."""

    def __init__(self):
        self.generators = [torch.Generator().manual_seed(0), random.Random(0), np.random.default_rng(0)]

    def __call__(self, rows):
        first, second, third = self.generators
        batch = collate(rows)
        batch["input_ids"][:, 0] = (
            torch.randint(9, (), generator=first) + second.randrange(9) + third.integers(9)
        )
        return batch


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


def trained(trainer):
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, {name: tensor.tolist() for name, tensor in trainer.model.state_dict().items()}


def random_state():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize(
    "build",
    [
        lambda folder: trainer_for(Restless(), folder, data_collator=Masking()),
        lambda folder: trainer_for(Restless(similarities), folder),
        lambda folder: outsan.patch(trainer_for(Restless(similarities), folder)),
        lambda folder: trainer_for(Tagger(), folder, train_dataset=Stream(examples())),
        lambda folder: trainer_for(Tagger(), folder, train_dataset=None, arguments={"bf16_full_eval": True}),
        lambda folder: trainer_for(tiny_model("gpt2"), folder, arguments={"gradient_checkpointing": True}),
        lambda folder: trainer_for(tiny_model("rwkv", rescale_every=1), folder),
    ],
    ids=["restless", "failing", "patched", "iterable", "cast", "checkpointing", "rwkv"],
)
def test_training_afterwards_is_the_same_bit_for_bit(tmp_path, build):
    def run(checked):
        trainer = build(tmp_path)
        if checked:
            assert "eval-step" not in outsan.check(trainer).skipped
        trainer.train_dataset = trainer.train_dataset or examples()
        return random_state(), trained(trainer)

    assert run(checked=True) == run(checked=False)


def test_in_the_middle_of_training(tmp_path):
    class Checking(transformers.TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            reports.append(outsan.check(trainer))

    reports, results = [], []
    for callbacks in ([], [Checking()]):
        arguments = {"gradient_accumulation_steps": 2, "max_steps": 3}
        trainer = trainer_for(Restless(), tmp_path, arguments=arguments, callbacks=callbacks)
        results.append(trained(trainer))
    assert results[0] == results[1]
    assert reports
    assert all(report.ok and not report.skipped for report in reports)


def test_the_trainer_and_its_surroundings_are_untouched(tmp_path):
    class Loud(transformers.TrainerCallback):
        def on_prediction_step(self, *args, **kwargs):
            calls.append("callback")

    class Saving(transformers.Trainer):
        def evaluation_loop(self, *args, **kwargs):
            Path(self.args.output_dir, "samples").touch()
            return super().evaluation_loop(*args, **kwargs)

    calls = []
    model = Tagger(similarities).eval()
    model.drop.train()
    trainer = trainer_for(model, tmp_path, Saving, callbacks=[Loud()], compute_metrics=calls.append)

    trainer.accelerator.owner = (
        trainer  # A way back to the trainer, as sentence-transformers' model card has.
    )

    def everything():
        holders = (trainer, trainer.args, trainer.state, trainer.accelerator, *model.modules())
        attributes = [{name: id(value) for name, value in vars(holder).items()} for holder in holders]
        hooks = [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()]
        return attributes, hooks, [p.grad for p in model.parameters()], list(tmp_path.rglob("*"))

    before = everything()
    assert not outsan.check(trainer).ok
    assert everything() == before
    assert calls == []


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.detach().numpy().fill(7),
        lambda layer: np.asarray(layer.weight.data).fill(7),
        lambda layer: layer.view.fill(7),
        lambda layer: torch.ops.aten.fill_.Scalar(layer.weight.data, 7),
        lambda layer: torch.ops.aten.fill_(layer.weight.data, 7),
    ],
)
def test_a_write_from_outside_torch_is_undone(write):
    layer = nn.Linear(3, 2)
    before, layer.view = layer.weight.tolist(), layer.bias.detach().numpy()
    bias = layer.bias.tolist()
    layer.register_forward_pre_hook(lambda *_: (write(layer), None)[1])
    assert outsan.check(layer, torch.ones(2, 3)).ok
    assert (layer.weight.tolist(), layer.bias.tolist()) == (before, bias)
    layer(torch.ones(2, 3))
    assert (layer.weight.tolist(), layer.bias.tolist()) != (before, bias)


def test_weights_are_not_copied():
    class Copies(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape == weight.shape:
                addresses.add(result.data_ptr())
            return result

    model, addresses = nn.Linear(300, 400), set()
    weight = model.weight
    with Copies():
        assert outsan.check(model, torch.ones(2, 300)).ok
    assert addresses == {weight.data_ptr()}


def test_a_graph_of_the_callers_survives():
    model = tiny_model("bert").train()
    twin, batch = copy.deepcopy(model), example_batch(model)
    for each in (model, twin):
        torch.manual_seed(0)
        loss = each(**batch).loss
        if each is model:
            with torch.no_grad():
                assert outsan.check(model, batch).ok
        loss.backward()
    assert all(
        torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), twin.parameters(), strict=True)
    )


def closing_over(source):
    class Closure(torch.utils.data.IterableDataset):
        def __iter__(self):
            return source

    return Closure()


@pytest.mark.parametrize("wrap", [Stream, closing_over, lambda source: Stream(Stream(source))])
def test_a_one_shot_iterable_is_not_used_up(tmp_path, wrap):
    source = (example for example in examples())
    report = outsan.check(
        trainer_for(Tagger(), tmp_path, train_dataset=wrap(source), eval_dataset=wrap(source))
    )
    assert "would use up" in report.skipped["train-step"]
    assert "would use up" in report.skipped["ragged-output"]
    assert len(list(source)) == len(examples())


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    def run(checked):
        arguments = {"use_cpu": False, "fp16": True}
        trainer = trainer_for(Tagger(similarities), tmp_path, arguments=arguments)
        if checked:
            assert {finding.code for finding in outsan.check(trainer).findings} == {"ragged-output"}
        return torch.cuda.get_rng_state().tolist(), trained(trainer)[0]

    assert run(checked=True) == run(checked=False)


def check_a_sharded_model():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, batch = Tagger().eval(), collate(examples())
    expected = model(**batch)["loss"].item()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return outsan.check(model, batch).skipped["train-step"], model(**batch)["loss"].item() - expected


@pytest.mark.newest
def test_a_sharded_model_is_skipped_and_still_works():
    for reason, difference in run_on_ranks(2, check_a_sharded_model):
        assert (reason.split()[0], difference) == ("FSDP", 0)


def test_lazy_modules_stay_lazy():
    model = nn.LazyLinear(2)
    assert "lazy" in outsan.check(model, torch.ones(2, 3)).skipped["train-step"]
    assert model.has_uninitialized_params()


def test_a_compiled_model_is_not_compiled_by_the_check():
    graphs = []
    model = torch.compile(Tagger(), backend=lambda graph, _: graphs.append(graph) or graph)
    assert outsan.check(model, collate(examples())).ok
    assert graphs == []
    model(**collate(examples()))
    assert graphs


def test_a_trainer_that_compiles_still_will(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The arguments reach accelerate through it.
    trainer = trainer_for(Tagger(), tmp_path, arguments={"torch_compile_backend": "eager"})
    assert outsan.check(trainer).ok
    assert trainer.accelerator.state.dynamo_plugin.backend == "EAGER"
