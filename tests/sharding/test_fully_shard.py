"""DTensor outputs and FSDP, on CPU ranks."""

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import outsan
from tests.integrations.test_loops import LOGITS
from tests.ranks import run_on_ranks
from tests.same import assert_same
from tests.trainers import batches, llama, make_trainer, texts

WHOLE = torch.arange(15.0).view(3, 5)


def sanitize_dtensors():
    mesh = init_device_mesh("cpu", (2,))
    output = [distribute_tensor(WHOLE, mesh, [placement]) for placement in (Replicate(), Shard(0), Shard(1))]
    return outsan.sanitize([*output, DTensor.from_local(WHOLE / 2, mesh, [Partial()])])


def test_a_dtensor_becomes_the_whole_tensor():
    assert_same(run_on_ranks(2, sanitize_dtensors), [[WHOLE] * 4] * 2)


def evaluate_sharded():
    model, collector = llama(), outsan.Collector()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    assert isinstance(model.lm_head.weight, DTensor)
    with torch.no_grad():
        for step, batch in list(enumerate(batches(texts([4] * 7))))[dist.get_rank() :: 2]:
            collector.add(model(**batch, use_cache=True), index=range(7)[2 * step : 2 * step + 2])
    return collector.gather()["logits"]


def test_a_fully_sharded_model():
    for logits in run_on_ranks(2, evaluate_sharded):
        np.testing.assert_allclose(logits, LOGITS, atol=1e-6)


def predict_sharded(folder):
    model = llama()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return outsan.predict(make_trainer(model), texts([4] * 7), folder=folder).padded("logits")


def test_predictions_of_a_sharded_model_have_the_fingerprint_of_the_whole(tmp_path):
    for logits in run_on_ranks(2, predict_sharded, tmp_path):
        np.testing.assert_allclose(logits, LOGITS, atol=1e-6)
    assert outsan.predict(make_trainer(llama()), texts([4] * 7), folder=tmp_path).complete
