"""`ddp_safe`, on two real processes. Plain DDP fails on torch 2.2 and 2.5, and tolerates it on 2.13."""

import copy
import tempfile

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import outsan
from outsan.trainer.ddp import broadcast_buffers, protect
from tests.gate.toys import Contrastive, Tagger, apply, bert, examples, found, similarities, trainer_for
from tests.ranks import run_on_ranks

IN_PLACE = "modified by an inplace operation"

WRAPPINGS = {
    "plain": lambda model: model,
    "peft": lambda model: peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["query", "position_embeddings"])
    ),
    "compiled": lambda model: torch.compile(model, backend="eager"),
}


def backward(model, rank):
    ids = torch.randint(32, (3, 4), generator=torch.Generator().manual_seed(rank))
    scores = model(input_ids=ids)[0][:, 0] @ model(input_ids=ids.flip(1))[0][:, 0].T
    nn.functional.cross_entropy(scores, outsan.indices(scores)).backward()


def gradients_and_expected(wrapping, late):
    model = WRAPPINGS[wrapping](bert()).eval()
    alone = copy.deepcopy(model)
    for rank in range(2):
        backward(alone, rank)
    wrapper = DistributedDataParallel(model if late else outsan.ddp_safe(model))
    backward(outsan.ddp_safe(wrapper) if late else wrapper, dist.get_rank())
    pairs = zip(model.parameters(), alone.parameters(), strict=True)
    return [(ours.grad, theirs.grad / 2) for ours, theirs in pairs if ours.requires_grad]


@pytest.mark.parametrize(("wrapping", "late"), [("plain", False), ("plain", True), ("peft", False)])
def test_two_forwards_give_the_gradients_of_one_process(wrapping, late):
    for pairs in run_on_ranks(2, gradients_and_expected, wrapping, late):
        assert pairs
        torch.testing.assert_close(*zip(*pairs, strict=True))


def case_e():
    def train(trainer):
        try:
            return trainer.train().training_loss
        except RuntimeError as error:
            return str(error)

    def build():
        return trainer_for(bert(), folder, Contrastive, eval_dataset=None, arguments={"max_steps": 2})

    with tempfile.TemporaryDirectory() as folder:
        trainer = build()
        before = outsan.check(trainer).findings
        apply(before[0], trainer)
        after = outsan.check(trainer).findings
        return before, after, train(trainer), train(outsan.patch(build())), train(build())


def test_case_e_is_an_error_exactly_where_it_fails_and_the_printed_fix_cures_it():
    for (finding,), after, fixed, patched, stock in run_on_ranks(2, case_e):
        assert (finding.code, after) == ("ddp-buffer", ())
        assert fixed == patched > 0
        if torch.__version__ < "2.6":
            assert finding.severity == "error"
        if finding.severity == "error":
            assert IN_PLACE in stock
        else:
            assert stock == fixed


def buffers_after_two_steps():
    model, rank = nn.BatchNorm1d(2), dist.get_rank()
    model.register_buffer("positions", torch.arange(4))
    model.register_buffer("counts", torch.tensor([5, rank]))
    wrapper = DistributedDataParallel(outsan.ddp_safe(model))
    wrapper(torch.arange(8.0).view(4, 2) + rank).sum().backward()
    own = model.running_mean.clone()
    model.num_batches_tracked += rank
    wrapper.eval()(torch.zeros(4, 2))
    return own, dict(model.named_buffers())


def test_state_is_still_synchronised():
    (first_own, first), (second_own, second) = run_on_ranks(2, buffers_after_two_steps)
    assert not torch.equal(first_own, second_own)
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def check_on_the_second_rank_alone():
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(Tagger(similarities), folder)
        findings = found(outsan.check(trainer)) if dist.get_rank() else None
        return findings, len(outsan.patch(trainer).predict(examples()).label_ids), trainer.args.world_size


def test_a_check_needs_no_other_rank():
    first, second = run_on_ranks(2, check_on_the_second_rank_alone)
    assert second[0] == [("ragged-output", "error", "scores"), ("ragged-output", "error", "maps")]
    assert first[1:] == second[1:] == (7, 2)


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_the_undo_is_exact_and_checkpoints_do_not_change(wrapping):
    inner = bert()
    model = WRAPPINGS[wrapping](inner)

    def state():
        return set(vars(model)), set(vars(inner)), list(model.state_dict())

    before, buffers = state(), list(broadcast_buffers(model))
    undo = protect(model)
    assert buffers
    assert broadcast_buffers(model) == {}
    assert state()[2] == before[2]
    undo()
    assert (state(), list(broadcast_buffers(model))) == (before, buffers)


def test_a_users_own_list_is_kept():
    model = bert()
    own = model._ddp_params_and_buffers_to_ignore = ["embeddings.word_embeddings.weight"]
    undo = protect(model)
    protect(model)()  # A second call adds nothing, so its undo removes nothing.
    assert {*own, "embeddings.position_ids"} <= set(model._ddp_params_and_buffers_to_ignore)
    undo()
    assert model._ddp_params_and_buffers_to_ignore is own
    assert own == ["embeddings.word_embeddings.weight"]


def test_refuses_what_is_not_a_module():
    with pytest.raises(outsan.OutsanError, match=r"not a str.*trainer\.model"):
        outsan.ddp_safe("bert")
