"""`sanitize` compared with other ways to detach or copy a nested output."""

import optree
import torch
import torch.utils._pytree as pytree
from accelerate.utils import recursively_apply
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.trainer_pt_utils import nested_detach

from benchmarks.measuring import duration, heading, race, report, row, verdict
from outsan import sanitize


def output_with(leaves):
    tensors = [torch.randn(2, 4, 8) for _ in range(leaves)]
    layers = {"hidden_states": tuple(tensors[2::2]), "attentions": tuple(tensors[3::2])} if leaves > 2 else {}
    return CausalLMOutputWithPast(loss=tensors[0], logits=tensors[1], **layers)


def contestants(output, copy):
    leaf = (lambda tensor: tensor.detach().clone()) if copy else torch.Tensor.detach
    as_dict = dict(output)  # optree would treat a ModelOutput as a leaf, so it gets a dict.
    return {
        "outsan": lambda: sanitize(output, copy=copy),
        **({} if copy else {"nested_detach": lambda: nested_detach(output)}),
        "accelerate": lambda: recursively_apply(leaf, output),
        "pytree": lambda: pytree.tree_map(leaf, output),
        "optree": lambda: optree.tree_map(leaf, as_dict),
    }


def main():
    heading("sanitize")
    for work, leaves, copy, peer, target in [
        ("detach a `ModelOutput` of 2 fields", 2, False, "nested_detach", 5),
        ("detach 131 leaves", 131, False, "nested_detach", 1.5),
        ("copy 2 small leaves", 2, True, "optree", 1),
        ("copy 131 small leaves", 131, True, "accelerate", 2),
    ]:
        report(work, race(contestants(output_with(leaves), copy), rounds=200, calls=10), peer, target)
    large = CausalLMOutputWithPast(loss=torch.ones(()), logits=torch.randn(4, 2**20))
    report("copy one leaf of 16 MiB", race(contestants(large, True), rounds=20))

    outputs = {leaves: output_with(leaves) for leaves in (1_000, 10_000, 100_000)}
    times = race({n: lambda each=each: sanitize(each) for n, each in outputs.items()}, rounds=10)
    each = [seconds / leaves for leaves, seconds in times.items()]
    per_leaf = ", ".join(map(duration, each))
    row(
        "copy 1,000, 10,000, 100,000 leaves: per leaf",
        per_leaf,
        "",
        verdict("at most doubles", each[2] < 2 * each[0]),
    )
