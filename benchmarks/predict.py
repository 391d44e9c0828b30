"""`Trainer.predict`, patched and stock."""

from functools import partial

import outsan
from benchmarks.measuring import heading, race, report
from tests.trainers import llama, make_trainer, texts


def contestants(data, preprocess=None, **sizes):
    def predict(prepare):
        keywords = {"compute_metrics": None, "preprocess_logits_for_metrics": preprocess}
        trainer = make_trainer(llama(**sizes), args={"per_device_eval_batch_size": 4}, **keywords)
        return partial(prepare(trainer).predict, data)

    return {"outsan": predict(outsan.patch), "stock": predict(lambda trainer: trainer)}


def main():
    def argmax(logits, _labels):
        return logits.argmax(-1)

    heading("Trainer.predict")
    data = texts([32] * 256)
    report(
        "64 batches, 1,000 MiB of logits", race(contestants(data, vocab_size=32_000), rounds=2), "stock", 5
    )
    reduced = race(contestants(data, argmax, vocab_size=32_000), rounds=15)
    report("the same, reduced by `argmax` first", reduced, "stock", 0.95)
    larger = contestants(data, vocab_size=2_000, hidden_size=256, intermediate_size=1024, num_hidden_layers=4)
    report("a larger model, 62 MiB of logits", race(larger, rounds=3))
    report("a model that costs almost nothing, reduced", race(contestants(data, argmax), rounds=15))
