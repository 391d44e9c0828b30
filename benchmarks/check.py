"""The cost of `outsan.check` in training steps of pretrained distilgpt2, for a small and a vast dataset."""

import sys
import tempfile
import time

import torch
import transformers

import outsan

TARGET_STEPS = 10
TIMED_STEPS = 5


class Tokens(torch.utils.data.Dataset):
    """Random texts of 16 to 64 tokens, made on demand."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        length = int(torch.randint(16, 65, (), generator=generator))
        return {"input_ids": torch.randint(50_000, (length,), generator=generator)}


def collate(rows):
    labels = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *args, **kwargs):
        self.times.append(time.process_time())


def main():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def trainer_on(size, folder):
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            max_steps=TIMED_STEPS + 1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        data = {"train_dataset": Tokens(size), "eval_dataset": Tokens(size), "data_collator": collate}
        return transformers.Trainer(model, args, **data, compute_metrics=lambda prediction: {})

    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        # The checks go first, so that they pay for every import and cold cache.
        for size in (100, 100_000_000):
            trainer = trainer_on(size, folder)
            start = time.process_time()
            report = outsan.check(trainer)
            seconds[size] = time.process_time() - start
            if report.skipped:
                sys.exit(f"Not every check ran:\n{report}")
        trainer, clock = trainer_on(100, folder), Clock()
        trainer.add_callback(clock)
        trainer.train()
    # The first step, which allocates the optimizer's state, is left out.
    step = (clock.times[-1] - clock.times[0]) / TIMED_STEPS

    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    print(f"threads: {torch.get_num_threads()}")
    print(f"one training step: {step:.2f} s")
    for size, cost in seconds.items():
        print(f"check, {size:>11,} examples: {cost:.2f} s = {cost / step:.1f} steps (target {TARGET_STEPS})")
    return int(max(seconds.values()) > TARGET_STEPS * step)


if __name__ == "__main__":
    sys.exit(main())
