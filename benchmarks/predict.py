"""`Trainer.predict`, patched and stock."""

from functools import partial

import transformers

import outsan
from benchmarks.measuring import heading, race, report, row, status, verdict
from tests.ranks import run_on_ranks, stop_all
from tests.trainers import llama, make_trainer, texts


def distilgpt2(examples, **keywords):
    """A trainer for the pretrained model, on texts of 32 to 128 tokens in batches of 4."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    data = texts([32 + 37 * number % 97 for number in range(examples)])
    return make_trainer(model, data, args={"per_device_eval_batch_size": 4}, compute_metrics=None, **keywords)


def share_held_in_the_loop():
    """What this rank's memory has grown by at the last step, over the size of all predictions."""

    class Gauge(transformers.TrainerCallback):
        def on_prediction_step(self, *_, **__):
            used.append(status("VmRSS"))

    used, data = [], texts([32] * 1_536)
    trainer = outsan.patch(make_trainer(llama(vocab_size=4_000), compute_metrics=None, callbacks=[Gauge]))
    nbytes = trainer.predict(data).predictions.nbytes
    return (used[-1] - used[0]) / nbytes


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

    trainer = distilgpt2(16)
    trainer.remove_callback(transformers.PrinterCallback)
    losses = {
        "outsan": lambda: outsan.patch(trainer).evaluate(),
        'loss="stock"': lambda: outsan.patch(trainer, loss="stock").evaluate(),
        "stock": lambda: outsan.unpatch(trainer).evaluate(),
    }
    report("`evaluate` of distilgpt2", race(losses, rounds=8), 'loss="stock"', 0.952)
    try:
        for size in (2, 3):
            share = max(run_on_ranks(size, share_held_in_the_loop, timeout=600))
            work = f"the share of 750 MiB that each of {size} ranks holds in the loop"
            row(work, f"{share:.2f}", "", verdict(f"about 1/{size}", share < 1.15 / size))
    finally:
        stop_all()
