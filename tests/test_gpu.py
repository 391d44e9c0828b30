"""What only a CUDA device can show. Offloaded caches are tested beside the other caches."""

import warnings

import pytest
import torch
import torch.distributed as dist
import transformers

import outsan
from tests import founding
from tests.collect import oracle
from tests.ranks import run_on_ranks
from tests.same import assert_same
from tests.trainers import batches, llama, make_trainer, stack, texts

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("flag", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_generation_under_cuda_autocast(flag, dtype):
    def build():
        return founding.case_c(dtype, use_cpu=False, **{"bf16": False, flag: True})

    with pytest.raises(RuntimeError, match=r"dtype|scalar type"):
        build().evaluate()
    trainer = outsan.patch(build())
    trainer.evaluate()
    with torch.autocast("cuda", dtype):
        prompts = [batch["input_ids"].cuda() for batch in batches(trainer.eval_dataset)]
        tokens = [trainer.model.generate(input_ids=ids, max_length=20).cpu() for ids in prompts]
    assert_same(trainer.compute_metrics.last.predictions, stack(tokens, pad=0))


def own_batch(rank):
    return torch.full((1 + rank, 2 + rank), float(rank))


def gather_over_nccl():
    small, large = own_batch(dist.get_rank()).cuda(), torch.full((2**20,), dist.get_rank(), device="cuda")
    collector = outsan.Collector()
    collector.add(small)
    result = outsan.gather([small, large])
    assert all(leaf.device == small.device for leaf in result)
    return result[0].cpu(), collector.gather(), result[1][:: 2**20].tolist()


def test_nccl():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    expected = oracle.joined([own_batch(0), own_batch(1)])
    assert_same(run_on_ranks(2, gather_over_nccl, backend="nccl"), [(expected, expected, [0, 1])] * 2)


def test_one_wait_for_the_device_per_batch():
    collector, output = outsan.Collector(), [torch.full((2, 3), at, device="cuda") for at in range(20)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            collector.add(output)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) <= 1
    assert_same(collector.result(), [leaf.cpu() for leaf in output])


def test_device_memory_is_flat_over_a_long_evaluation():
    class Gauge(transformers.TrainerCallback):
        def on_prediction_step(self, *_, **__):
            used.append(torch.cuda.memory_allocated())

    used = []
    trainer = make_trainer(llama(vocab_size=8000), args={"use_cpu": False}, callbacks=[Gauge])
    assert len(outsan.patch(trainer).predict(texts([32] * 400)).predictions) == 400
    # Trainer's loop keeps the losses, which are far less than one batch of logits.
    assert max(used) - min(used) < 2 * 32 * 8000 * 4
