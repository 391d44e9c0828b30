"""Ranks that split a model or a sequence between them, and process groups with unusual backends."""

import inspect
import types

import accelerate
import numpy as np
import pytest
import torch.distributed as dist
import transformers
from accelerate.data_loader import prepare_data_loader

import outsan
from tests.ranks import run_on_ranks
from tests.trainer.test_exact_loss import one_at_a_time, tokens
from tests.trainer.test_same_as_stock import Stream
from tests.trainers import llama, make_trainer, run_directly, stack, texts

DATA = texts([4] * 7)


def with_tensor_parallel_loader(replicas, stream):
    """accelerate's own loader for a mesh. Whether the model is really split does not show in the batches."""
    from torch.distributed.device_mesh import init_device_mesh

    names = ("dp_replicate", "tp") if replicas > 1 else ("tp",)
    mesh = init_device_mesh("cpu", (replicas, 2)[-len(names) :], mesh_dim_names=names)

    trainer, data = make_trainer(llama()), Stream(DATA) if stream else DATA
    trainer.accelerator.state.device_mesh = mesh
    stock = len(trainer.predict(data).predictions)
    result = outsan.patch(trainer, loss="exact").predict(data)
    return stock, result.predictions, result.metrics["test_loss"]


@pytest.mark.skipif(
    "dp_replicate" not in inspect.getsource(prepare_data_loader), reason="this accelerate has no such mesh"
)
@pytest.mark.parametrize(("replicas", "stream"), [(1, False), (1, True), (2, False)])
def test_ranks_that_share_a_batch_give_it_once(replicas, stream):
    for stock, predictions, loss in run_on_ranks(2 * replicas, with_tensor_parallel_loader, replicas, stream):
        assert stock > len(DATA)
        np.testing.assert_allclose(
            predictions, stack(o.logits for o in run_directly(llama(), DATA)), atol=1e-6
        )
        assert loss == pytest.approx(one_at_a_time(llama(), DATA, tokens(1))[0], rel=1e-5)


@pytest.mark.skipif(
    "context_parallel" not in inspect.getsource(transformers.Trainer.prediction_step)
    or not hasattr(accelerate.Accelerator, "parallelism_config"),
    reason="this version evaluates whole sequences",
)
def test_parts_of_sequences_are_refused(monkeypatch):
    trainer = outsan.patch(make_trainer(llama()))
    # accelerate allows context parallelism only with FSDP on GPUs.
    config = types.SimpleNamespace(cp_enabled=True, cp_size=2, tp_size=1, sp_size=1, sp_backend=None)
    loader = trainer.get_test_dataloader(DATA)
    trainer.accelerator._models.append(trainer.model)  # Or the loop would prepare it for FSDP.
    monkeypatch.setattr(type(trainer.accelerator), "parallelism_config", config)
    with pytest.raises(outsan.OutsanError, match=r"context parallelism.*prediction_loss_only"):
        trainer.evaluation_loop(loader, "Prediction")


def gather_over(backend):
    group = dist.new_group(backend=backend) if backend else None
    return str(dist.get_backend(group)), outsan.gather(dist.get_rank(), group=group).tolist()


def test_a_backend_given_per_device():
    assert run_on_ranks(2, gather_over, "cpu:gloo,cuda:gloo") == [("cpu:gloo,cuda:gloo", [0, 1])] * 2


@pytest.mark.newest
def test_a_backend_left_to_torch():
    for name, ranks in run_on_ranks(2, gather_over, None, backend=None):
        assert name in ("undefined", "gloo")
        assert ranks == [0, 1]
