"""The plain Trainer crashes when it first evaluates a model that returns its cache. One line fixes that.

A small language model learns to count: after 7 comes 8. This takes seconds on a CPU and downloads nothing.
"""

import random
import tempfile

import torch
import transformers

import outsan

NUMBERS = 50


class Model(torch.nn.Module):
    """A language model inside a module of your own, as when you add a head or a loss."""

    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=NUMBERS, **sizes))

    def forward(self, input_ids, labels):
        return self.llama(input_ids, labels=labels)


def collate(examples):
    rows = [torch.tensor(example["input_ids"]) for example in examples]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def accuracy(evaluation):
    guesses, labels = evaluation.predictions[:, :-1].argmax(-1), evaluation.label_ids[:, 1:]
    return {"accuracy": (guesses == labels)[labels != -100].mean()}


class PrintAccuracy(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **_):
        print(f"  step {state.global_step:2}: {metrics['eval_accuracy']:4.0%} of next numbers are right")


def build_trainer(folder):
    transformers.set_seed(0)
    data = [
        {"input_ids": list(range(start, start + n))} for n in range(2, 12) for start in range(NUMBERS - n)
    ]
    random.shuffle(data)
    args = transformers.TrainingArguments(
        folder, max_steps=20, learning_rate=2e-3, use_cpu=True, report_to=[], disable_tqdm=True
    )
    args.set_evaluate("steps", steps=5, delay=0).set_save("no")
    trainer = transformers.Trainer(
        Model(), args, collate, data[100:], data[:100], compute_metrics=accuracy, callbacks=[PrintAccuracy]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


with tempfile.TemporaryDirectory() as folder:
    print("The plain Trainer:")
    trainer = build_trainer(folder)
    try:
        trainer.train()
    except (TypeError, AttributeError, RuntimeError) as error:
        print(f"  step {trainer.state.global_step:2}: {type(error).__name__}: {str(error).split('. ')[0]}")

    print(f"After outsan.patch, on 100 held-out sequences (guessing gets {1 / NUMBERS:.0%}):")
    trainer = build_trainer(folder)
    outsan.patch(trainer, keep="logits")
    trainer.train()
