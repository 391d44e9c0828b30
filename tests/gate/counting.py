"""A task that a tiny model learns in a second: count upwards to 19, and then stop."""

import tempfile

import tokenizers
import torch
import transformers

from tests.gate.toys import trainer_for

PAD, START, END, UNKNOWN, ZERO = range(5)
LAST, VOCABULARY = 19, 32


def tokenizer(adds_start=False, words=(), **special):
    names = ["<pad>", "<s>", "</s>", "<unk>", *map(str, range(LAST + 1)), *words]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({n: i for i, n in enumerate(names)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if adds_start:
        core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", START)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"} | special
    inputs = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=inputs, **special)


def count(first, last=LAST):
    return list(range(ZERO + first, ZERO + last + 1))


def spelled(first, last=LAST):
    return " ".join(map(str, range(first, last + 1)))


def sequences():
    return [[START, *count(first), END] for first in range(16)]


def llama(cls=transformers.LlamaForCausalLM, **overrides):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    special = {"pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
    return cls(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes | special | overrides))


def pad(rows):
    """Pads each column on the right. Without labels, every token counts."""
    rows = [{"labels": row["input_ids"], "attention_mask": [1] * len(row["input_ids"])} | row for row in rows]
    return {
        key: torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(row[key]) for row in rows], True, -100 if key == "labels" else PAD
        )
        for key in rows[0]
    }


def flatten(rows):
    """One row, in which only the positions say where an example starts."""
    lists = [row["input_ids"] for row in rows]
    return {
        "input_ids": torch.tensor([[id_ for ids in lists for id_ in ids]]),
        "labels": torch.tensor([[id_ for ids in lists for id_ in [-100, *ids[1:]]]]),
        "position_ids": torch.tensor([[at for ids in lists for at in range(len(ids))]]),
    }


def run(rows=None, collator=pad, model=llama, cls=None, arguments=None, **parts):
    """A function that builds a trainer. `rows` are dicts, or lists of input ids."""
    rows = [row if isinstance(row, dict) else {"input_ids": row} for row in rows or sequences()]
    arguments = {"per_device_train_batch_size": 4, "max_steps": 80, "learning_rate": 2e-2} | (arguments or {})
    arguments |= {"logging_strategy": "no", "remove_unused_columns": False}
    parts |= {"train_dataset": rows, "eval_dataset": None, "data_collator": collator, "compute_metrics": None}
    return lambda folder: trainer_for(model(), folder, cls, arguments=arguments, **parts)


def trained(build):
    with tempfile.TemporaryDirectory() as folder:
        trainer = build(folder)
        trainer.train()
    return trainer.model.eval()


def goes_on(model, prompt=(START, ZERO + 12, ZERO + 13), tokens=7):
    """The most likely tokens after the prompt. A sound model gives `count(14)` and the end token."""
    ids = list(prompt)
    for _ in range(tokens):
        ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def moved_by_its_neighbour(trainer, rows):
    """How far the last example's last logits move when the one before it is another."""
    model, first, other, last = trainer.model.eval(), *({"input_ids": ids} for ids in rows)
    one, two = (model(**trainer.data_collator([each, last]))["logits"][-1, -1] for each in (first, other))
    return float((one - two).abs().max())
