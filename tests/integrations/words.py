"""A real tokenizer that needs no download, and text for it."""

import tokenizers
import transformers

WORDS = [f"w{number}" for number in range(29)]


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<unk>", "</s>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>"}
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=names, **special)


def sentences(start, count=5, length=3):
    return [
        " " + " ".join(WORDS[(start + 3 * row + at) % 29] for at in range(length)) for row in range(count)
    ]
