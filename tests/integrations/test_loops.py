"""Lightning and a plain accelerate loop, through `sanitize` and `Collector`."""

import lightning
import numpy as np
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator

import outsan
from outsan.testing import assert_plain
from tests.ranks import run_on_ranks
from tests.trainers import collate, llama, run_directly, stack, texts

DATA = [example | {"index": at} for at, example in enumerate(texts([4] * 7))]
LOGITS = stack(output.logits for output in run_directly(llama(), texts([4] * 7)))


def collate_with_index(examples):
    inputs = collate([{name: value for name, value in each.items() if name != "index"} for each in examples])
    return inputs, torch.tensor([each["index"] for each in examples])


def loader():
    return torch.utils.data.DataLoader(DATA, batch_size=2, collate_fn=collate_with_index)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def on_validation_epoch_start(self):
        self.collector = outsan.Collector()

    def validation_step(self, batch):
        inputs, index = batch
        self.collector.add(self.model(**inputs, use_cache=True), index=index)

    def on_validation_epoch_end(self):
        self.gathered = self.collector.gather()

    def predict_step(self, batch):
        inputs, index = batch
        return outsan.sanitize(self.model(**inputs, use_cache=True), device="cpu"), index


def with_lightning():
    options = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
    }
    if dist.is_initialized():
        options |= {"strategy": "ddp", "devices": dist.get_world_size()}
    trainer, module = lightning.Trainer(**options), Module()
    trainer.validate(module, loader())
    collector = outsan.Collector()
    for output, index in trainer.predict(module, loader()):
        assert_plain(output)
        collector.add(output, index=index)
    return [module.gathered, collector.gather()]


def with_accelerate():
    model, batches = Accelerator(cpu=True).prepare(llama(), loader())
    collector = outsan.Collector()
    with torch.no_grad():
        for inputs, index in batches:
            collector.add(model(**inputs, use_cache=True), index=index)
    return [collector.gather()]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("loop", [with_accelerate, with_lightning])
def test_each_example_arrives_once_and_in_order(loop, ranks):
    for results in [loop()] if ranks == 1 else run_on_ranks(ranks, loop):
        for result in results:
            assert list(result) == ["loss", "logits"]
            assert result["logits"].shape == LOGITS.shape
            np.testing.assert_allclose(result["logits"], LOGITS, atol=1e-6)
