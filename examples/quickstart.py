"""Stock evaluation fails on a model that returns its cache; one line cures it. Nothing is downloaded."""

import tempfile

import torch
import transformers

import outsan


class Model(torch.nn.Module):
    """Any module of your own round a language model."""

    def __init__(self):
        super().__init__()
        config = transformers.GPT2Config(
            vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
        )
        self.language_model = transformers.GPT2LMHeadModel(config)

    def forward(self, input_ids, labels):
        return self.language_model(input_ids, labels=labels, use_cache=True)


def accuracy(evaluation):
    guesses, labels = evaluation.predictions[:, :-1].argmax(-1), evaluation.label_ids[:, 1:]
    return {"accuracy": (guesses == labels)[labels != -100].mean(), "rows": len(labels)}


data = [{"input_ids": list(range(length)), "labels": list(range(length))} for length in (3, 7, 5)]
with tempfile.TemporaryDirectory() as folder:
    args = transformers.TrainingArguments(
        folder, per_device_eval_batch_size=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    trainer = transformers.Trainer(Model(), args, eval_dataset=data, compute_metrics=accuracy)

    try:
        trainer.evaluate()
    except (TypeError, AttributeError, RuntimeError) as error:
        print(f"Stock fails. {type(error).__name__}: {error}\n")

    outsan.patch(trainer)
    metrics = trainer.evaluate()
    rows, score = metrics["eval_rows"], metrics["eval_accuracy"]
    print(f"\nPatched, it evaluates {rows} rows to an accuracy of {score:.2f}.")
