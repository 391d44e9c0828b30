import torch
from transformers.modeling_outputs import CausalLMOutputWithPast

import outsan
from tests.plain.test_sanitize import dynamic_cache


def test_the_tree_marks_what_is_not_plain():
    output = CausalLMOutputWithPast(
        logits=torch.zeros(2, 4, 64, dtype=torch.bfloat16),
        past_key_values=dynamic_cache(),
        attentions=(None, "text", {"two\nlines": 1}),
    )
    assert [" ".join(line.split()) for line in outsan.describe(output).splitlines()] == [
        "output CausalLMOutputWithPast of 3 (not plain: becomes a dict)",
        "logits Tensor [2, 4, 64] bfloat16 cpu 1.0 KiB",
        "past_key_values DynamicCache (not plain: a cache)",
        "attentions tuple of 3",
        "attentions.0 None (not plain: left out, or () in a sequence)",
        "attentions.1 str (not plain: cannot be converted to a tensor)",
        "attentions.2 dict of 1",
        r"'attentions.2.two\nlines' int [] int64 cpu 8 B (not plain: becomes a Tensor)",
    ]


def test_a_plain_value_has_no_mark():
    assert "not plain" not in outsan.describe({"a": [torch.zeros(1), ()], "past_key_values": ()})
