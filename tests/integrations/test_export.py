"""Sanitized outputs where raw ones break: tracing, safetensors and queues."""

import pytest
import safetensors.torch
import torch
import transformers

import outsan
from tests.same import assert_same, flatten
from tests.trainers import llama

IDS, OTHER = torch.tensor([[3, 4, 5], [6, 7, 8]]), torch.tensor([[9, 8, 7], [6, 5, 4]])


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def raw(self, ids):
        return self.model(ids, past_key_values=transformers.DynamicCache(), use_cache=True)

    def forward(self, ids):
        return outsan.sanitize(self.raw(ids), cache="legacy", detach=False, copy=False)


class AsTuple(Plain):
    def forward(self, ids):
        return tuple(super().forward(ids).values())


def expected():
    output = Plain().raw(OTHER)
    return {"logits": output.logits, "past_key_values": outsan.to_legacy(output["past_key_values"])}


def test_export():
    assert_same(torch.export.export(Plain(), (IDS,)).module()(OTHER), expected())


def test_compile_as_one_graph_that_keeps_gradients():
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    module = Plain()
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    compiled(IDS)
    result = compiled(OTHER)
    assert_same(result, expected())
    assert len(graphs) == 1
    result["past_key_values"][0][0].sum().backward()
    assert module.model.model.layers[0].self_attn.k_proj.weight.grad.any()


def test_trace():
    assert_same(torch.jit.trace(AsTuple(), IDS)(OTHER), tuple(expected().values()))


def test_safetensors():
    logits = llama()(IDS).logits
    output = {"logits": logits, "last": logits[:, -1]}
    with pytest.raises((RuntimeError, ValueError)):
        safetensors.torch.save(output)
    plain = outsan.sanitize(output)
    loaded = safetensors.torch.load(safetensors.torch.save(plain))
    assert_same({name: loaded[name] for name in plain}, plain)


def produce(queue, received):
    queue.put(outsan.sanitize(Plain().raw(OTHER), cache="legacy"))
    received.wait()


def test_a_queue_between_processes():
    context = torch.multiprocessing.get_context("spawn")
    with pytest.raises(RuntimeError, match="requires_grad"):
        context.SimpleQueue().put(Plain().raw(OTHER))
    queue, received = context.Queue(), context.Event()
    producer = context.Process(target=produce, args=(queue, received))
    producer.start()
    try:
        result = queue.get(timeout=120)
    finally:
        received.set()
        producer.join()
    assert len(flatten(result)) == 5
    assert_same(result, expected())
