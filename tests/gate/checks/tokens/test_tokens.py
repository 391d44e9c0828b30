"""Runs that finish, and train on the wrong tokens. The plain Trainer's model shows the harm."""

import json
import random
import re
from xml.etree import ElementTree

import pytest
import torch
import transformers
from torch import nn

import outsan
from outsan.gate.checks.finding import coloured
from outsan.gate.checks.tokens.influence import Influences
from outsan.gate.checks.topics import CODES
from outsan.gate.report import formats
from outsan.testing import example_batch, tiny_model
from tests.gate.counting import (
    END,
    PAD,
    START,
    VOCABULARY,
    ZERO,
    count,
    flatten,
    goes_on,
    llama,
    moved_by_its_neighbour,
    pad,
    run,
    sequences,
    spelled,
    tokenizer,
    trained,
)
from tests.gate.runs import codes, fixed

RIGHT = [*count(14), END]
NEIGHBOURS = [count(0, 5), count(6, 11), count(12, 17)]
TOKEN_CODES = {
    "label-shift",
    "eos-untrained",
    "repeated-bos",
    "truncated-targets",
    "examples-leak",
    "sees-future",
}


def only(build, code, severity="error"):
    report = outsan.rehearse(build)
    assert codes(report) == [(code, severity)], report
    return report.findings[0]


def assert_sound(build, untried=()):
    report = outsan.rehearse(build)
    assert not report.findings, report
    assert TOKEN_CODES & set(report.skipped) == set(untried), report


def assert_cured(build, finding):
    assert_sound(fixed(build, finding))
    assert goes_on(trained(fixed(build, finding))) == RIGHT


def masking_pad(**special):
    return transformers.DataCollatorForLanguageModeling(tokenizer(**special), mlm=False)


def shifted():
    return [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in sequences()]


def answered(limit=None, end=(END,)):
    """A prompt that does not count, and an answer that counts on from it."""
    rows = [([START, *count(first, first + 1 + first % 3)], first + 2 + first % 3) for first in range(12)]
    rows = [(prompt, [*count(first), *end]) for prompt, first in rows]
    return [{"input_ids": (p + a)[:limit], "labels": ([-100] * len(p) + a)[:limit]} for p, a in rows]


class OwnLoss(transformers.Trainer):
    """Compares each position's logits with the label in the same place."""

    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        return nn.functional.cross_entropy(logits.transpose(1, 2), inputs["labels"])


class Fused(transformers.LlamaForCausalLM):
    """Never holds logits per row, as with Liger's loss."""

    def forward(self, input_ids, attention_mask=None, labels=None, **others):
        if labels is None:
            return super().forward(input_ids, attention_mask, **others)
        states = self.model(input_ids, attention_mask).last_hidden_state[:, :-1].flatten(0, 1)
        return {"loss": nn.functional.cross_entropy(self.lm_head(states), labels[:, 1:].flatten())}


class Encoder(nn.Module):
    def __init__(self, batch_first=True, normalise=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=batch_first)
        self.norm = nn.BatchNorm1d(8) if normalise else nn.Identity()

    def forward(self, input_ids, labels, attention_mask):
        logits = self.head(self.norm(self.layer(self.embed(input_ids)).mT).mT)
        return {"loss": nn.functional.cross_entropy(logits.mT, labels % 2), "logits": logits}


def test_the_sound_run():
    assert goes_on(trained(run())) == RIGHT
    assert_sound(run())


def test_labels_that_are_shifted_twice():
    build = run(shifted())
    assert goes_on(trained(build), tokens=1) == count(15, 15)
    finding = only(build, "label-shift")
    assert "after the next one" in finding.message
    assert_cured(build, finding)


@pytest.mark.newest
def test_a_fused_loss_shifts_too():
    assert_sound(run(model=lambda: llama(Fused)))
    only(run(shifted(), model=lambda: llama(Fused)), "label-shift")


@pytest.mark.newest
def test_labels_that_nothing_shifts():
    build = run(cls=OwnLoss)
    assert goes_on(trained(build), tokens=3) == count(13, 13) * 3
    assert_cured(build, only(build, "label-shift"))


@pytest.mark.newest
def test_a_decoder_whose_own_loss_does_not_shift():
    """transformers issue 10480."""
    build = run(model=lambda: tiny_model("bart", "causal", max_position_embeddings=32))
    assert goes_on(trained(build), tokens=3) == count(13, 13) * 3
    assert_cured(build, only(build, "label-shift"))


class ShiftsAgain(transformers.T5ForConditionalGeneration):
    """The fault of Moonshine and Florence-2: transformers pull request 46898."""

    def forward(self, input_ids, attention_mask, labels):
        output = super().forward(input_ids, attention_mask, labels=labels)
        output.loss = nn.functional.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:])
        return output


def test_an_encoder_decoder():
    def t5(cls):
        return lambda: cls(tiny_model("t5").config)

    rows = [{"input_ids": ids[1:3], "labels": ids[3:]} for ids in sequences()]
    sound = run(rows, model=t5(transformers.T5ForConditionalGeneration))
    assert_sound(sound)
    assert "<19><20>⟦<21><22><23><2>⟧" in outsan.rehearse(sound, show=16).examples
    assert ("label-shift", "error") in codes(outsan.rehearse(run(rows, model=t5(ShiftsAgain))))


def test_the_end_token_is_the_pad_token():
    build = run(collator=masking_pad(pad_token="</s>"))
    assert END not in goes_on(trained(build), tokens=20)
    finding = only(build, "eos-untrained")
    assert finding.message.startswith("16 of the 16 examples")
    assert finding.example.endswith("18 19⟧ </s>")
    assert_cured(build, finding)
    assert_sound(run(collator=masking_pad()))


@pytest.mark.newest
def test_the_attention_mask_hides_the_end_token_too():
    """TRL issue 1623."""

    def collate(rows):
        ids = pad(rows)["input_ids"]
        ids[ids == PAD] = END
        return {"input_ids": ids, "attention_mask": ids != END, "labels": ids.masked_fill(ids == END, -100)}

    build = run(collator=collate, model=lambda: llama(pad_token_id=END))
    assert END not in goes_on(trained(build), tokens=20)
    assert_sound(fixed(build, only(build, "eos-untrained")))


@pytest.mark.newest
def test_end_tokens_within_blocks_are_a_doubt():
    text = [id_ for ids in sequences() for id_ in ids]
    blocks = [text[start : start + 24] for start in range(0, len(text) - 24, 24)]
    only(run(blocks, masking_pad(pad_token="</s>")), "eos-untrained", "warning")


def test_two_start_tokens():
    words = tokenizer(adds_start=True)
    rows = [dict(words(f"<s> {spelled(first)} </s>")) for first in range(16)]
    build = run(rows, masking_pad())
    assert all(row["input_ids"][:2] == [START, START] for row in rows)
    finding = only(build, "repeated-bos")
    assert finding.example.startswith("<s>⟦ <s> ")
    assert_cured(build, finding)


@pytest.mark.newest
@pytest.mark.parametrize(("limit", "severity"), [(10, "error"), (19, "warning")])
def test_answers_that_a_limit_cuts(limit, severity):
    rows = answered(limit)
    cut = sum(END not in row["labels"] for row in rows)
    assert (cut > len(rows) / 2) == (severity == "error")
    finding = only(run(rows), "truncated-targets", severity)
    assert f"limit of {limit} tokens, {cut} of the 12 examples" in finding.message
    assert_sound(run(answered()))


@pytest.mark.newest
def test_cut_answers_are_counted_in_every_row_with_the_length_that_fits():
    def cutting(limit):
        return lambda rows: pad([{key: values[:limit] for key, values in row.items()} for row in rows])

    rows = answered() * 17
    lengths = [len(row["input_ids"]) for row in rows]
    finding = only(run(rows, cutting(19)), "truncated-targets", "warning")
    assert f"{sum(length > 19 for length in lengths)} of the 204 examples" in finding.message
    assert "⟦" in finding.example
    fit = int(re.search(r"max_length=(\d+)", finding.fix)[1])
    assert fit == max(lengths)
    assert_sound(run(rows, cutting(fit)))


def four_dimensional(causal):
    def collate(rows):
        batch = pad(rows)
        rows, length = batch["input_ids"].shape
        mask = torch.ones(rows, 1, length, length, dtype=torch.bool)
        return batch | {"attention_mask": mask.tril() if causal else mask}

    return collate


@pytest.mark.newest
def test_a_mask_of_ones():
    build = run(collator=four_dimensional(causal=False))
    trainer = build("unused")
    one, other = (trainer.data_collator([{"input_ids": [START, ZERO, last]}]) for last in count(1, 2))
    assert not torch.equal(trainer.model(**one).logits[0, 1], trainer.model(**other).logits[0, 1])
    assert_cured(build, only(build, "sees-future"))
    assert_sound(run(collator=four_dimensional(causal=True)))


def test_an_encoder_under_a_next_token_loss():
    def bert(is_decoder):
        return lambda: tiny_model(
            "bert", "causal", is_decoder=is_decoder, max_position_embeddings=32, eos_token_id=END
        )

    model = bert(False)()
    one, other = (model(torch.tensor([[START, ZERO, last]])).logits[0, 1] for last in count(1, 2))
    assert not torch.equal(one, other)
    assert "is_decoder=True" in only(run(model=bert(False)), "sees-future").fix
    assert_sound(run(model=bert(True)))


@pytest.mark.newest
@pytest.mark.parametrize("linear", [True, False], ids=["linear attention", "full attention"])
def test_packing(linear):
    def model():
        kinds = ["linear_attention" if linear else "full_attention", "full_attention"]
        config = tiny_model("qwen3_5", "causal").config
        config.update({"layer_types": kinds, "num_hidden_layers": 2, "use_cache": False, "eos_token_id": END})
        torch.manual_seed(0)
        return transformers.Qwen3_5ForCausalLM(config)

    build = run(collator=transformers.DataCollatorWithFlattening(), model=model)
    assert (moved_by_its_neighbour(build("unused"), NEIGHBOURS) > 0) == linear
    if linear:
        build = fixed(build, only(build, "examples-leak"))
        assert moved_by_its_neighbour(build("unused"), NEIGHBOURS) == 0
    assert_sound(build)


@pytest.mark.parametrize("mask", [False, True], ids=["a cache", "a mask of ones"])
def test_packing_that_the_attention_does_not_notice(mask):
    """With the mask, transformers pull request 46634. Older releases notice it under flash attention only."""

    def collate(rows):
        batch = flatten(rows)
        return batch | (
            {"attention_mask": torch.ones_like(batch["input_ids"])} if mask else {"use_cache": True}
        )

    build = run(collator=collate)
    assert moved_by_its_neighbour(build("unused"), NEIGHBOURS) > 0
    build = fixed(build, only(build, "examples-leak"))
    assert moved_by_its_neighbour(build("unused"), NEIGHBOURS) == 0
    assert_sound(build)


@pytest.mark.newest
def test_examples_that_are_numbered_in_the_mask():
    """OpenRLHF issue 377: transformers takes any number in the mask for 1."""

    def collate(rows):
        batch = flatten(rows)
        return batch | {"attention_mask": (batch.pop("position_ids") == 0).cumsum(1)}

    build = run(collator=collate)
    assert moved_by_its_neighbour(build("unused"), NEIGHBOURS) > 0
    only(build, "examples-leak")


@pytest.mark.newest
def test_a_layer_that_takes_the_batch_for_the_sequence():
    build = run(model=lambda: Encoder(batch_first=False))
    assert moved_by_its_neighbour(build("unused"), NEIGHBOURS) > 0
    assert "batch_first=True" in only(build, "examples-leak").fix
    assert_sound(run(model=Encoder))


def blocks(ids, length=12):
    return [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]


def prefix_mask(rows):
    """The prompt attends in both directions."""
    batch = pad(rows)
    length = batch["input_ids"].shape[1]
    prompt = (batch["labels"] != -100).cumsum(1) == 0
    return batch | {"attention_mask": torch.ones(length, length).tril().bool() | prompt[:, None, None]}


class MasksThePrompt(transformers.Trainer):
    """The collator masks the end token, and the loss counts it after all."""

    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        return model(**inputs).loss


def conversations_in_blocks():
    columns = {key: blocks([id_ for row in answered() for id_ in row[key]], 30) for key in answered()[0]}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


LOOK_ALIKES = {
    "blocks without an end token": lambda: run(blocks(count(0) * 9), masking_pad(pad_token="</s>")),
    "padding with the end token": lambda: run(
        [ids[:-1] for ids in sequences()], masking_pad(pad_token="</s>")
    ),
    "one token to start and end": lambda: run(
        blocks([END, *count(0, 9), END] * 12)[:4] + blocks([END, END, *count(0, 9)] * 2),
        masking_pad(bos_token="</s>"),
    ),
    "left padding with the start token": lambda: run(
        collator=transformers.DataCollatorForSeq2Seq(tokenizer(pad_token="<s>", padding_side="left")),
        rows=answered(),
    ),
    "an own loss on shifted labels": lambda: run(shifted(), cls=OwnLoss),
    "label smoothing": lambda: run(arguments={"label_smoothing_factor": 0.1}),
    "packing without boundaries": lambda: run(blocks([id_ for ids in sequences() for id_ in ids])),
    "conversations in blocks": lambda: run(conversations_in_blocks()),
    "answers of one length": lambda: run(
        [{"input_ids": count(n, n + 5), "labels": [-100] * 4 + count(n + 4, n + 5)} for n in range(12)]
    ),
    "answers without an end token": lambda: run(answered(end=())),
    "a prefix model": lambda: run(answered(), prefix_mask),
    "a masked language model": lambda: run(
        collator=transformers.DataCollatorForLanguageModeling(
            tokenizer(mask_token="<unk>"), mlm_probability=0.5
        ),
        model=lambda: tiny_model("bert", max_position_embeddings=32),
    ),
    "batch normalisation": lambda: run(model=lambda: Encoder(normalise=True)),
    "dropout and checkpointing": lambda: run(
        collator=flatten,
        model=lambda: llama(attention_dropout=0.5),
        arguments={"gradient_checkpointing": True},
    ),
    "one example per batch": lambda: run(arguments={"per_device_train_batch_size": 1}),
    "noise on the embeddings": lambda: run(arguments={"neftune_noise_alpha": 5}),
    "bfloat16": lambda: run(model=lambda: tiny_model("mixtral"), arguments={"bf16": True}),
}


@pytest.mark.newest
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_sound_run_that_looks_alike(name):
    assert_sound(LOOK_ALIKES[name]())


@pytest.mark.newest
def test_what_the_step_changes_is_judged_as_the_model_gets_it():
    build = run(collator=masking_pad(pad_token="</s>"), cls=MasksThePrompt)
    assert goes_on(trained(build)) == RIGHT
    assert_sound(build, untried=["truncated-targets"])


@pytest.mark.newest
@pytest.mark.parametrize("kind", ["paligemma", "gemma3", "llava"])
def test_a_vision_language_model(kind):
    batch = example_batch(tiny_model(kind), rows=6, length=12)
    rows = [{key: value[row] for key, value in batch.items()} for row in range(6)]
    assert_sound(run(rows, transformers.default_data_collator, lambda: tiny_model(kind)))


@pytest.mark.newest
def test_virtual_tokens():
    import peft

    def model():
        return peft.get_peft_model(
            llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        )

    assert_sound(run(model=model))
    only(run(shifted(), model=model), "label-shift")


@pytest.mark.newest
def test_a_model_without_tokens_says_what_was_not_tried():
    batch = example_batch(tiny_model("vit"), rows=6)
    rows = [{key: value[row] for key, value in batch.items()} for row in range(6)]
    assert_sound(run(rows, transformers.default_data_collator, lambda: tiny_model("vit")), ["examples-leak"])


class Rounds(nn.Module):
    """Scales by the batch's largest value to round, as dynamic quantisation does. No gradient flows there."""

    def __init__(self):
        super().__init__()
        self.embed, self.seen = nn.Embedding(VOCABULARY, 8), set()

    def forward(self, input_ids):
        self.seen.update(input_ids.flatten().tolist())
        states = self.embed(input_ids)
        step = states.abs().mean() / 64
        return states + ((states / step).round() * step - states).detach()


@pytest.mark.newest
@pytest.mark.parametrize("seed", range(5))
def test_rounding_is_no_influence_and_only_the_batchs_own_tokens_are_put_in(seed):
    generator, model = random.Random(seed), Rounds()
    known = generator.sample(range(VOCABULARY), 6)
    ids = torch.tensor([generator.choices(known, k=9) for _ in range(3)])
    influences = Influences(model, {"input_ids": ids})
    for influence in (influences.of_other_examples(), influences.of_later_tokens()):
        assert influence.change > 0
        assert not influence.found
    assert model.seen <= set(known)


@pytest.mark.newest
def test_show():
    build = run(answered(), transformers.DataCollatorForSeq2Seq(tokenizer()))
    assert not outsan.rehearse(build).examples
    report = outsan.rehearse(build, show=20)
    assert len(report.examples) == 12
    assert "<s> 11 12 13 14⟦ 15 16 17 18 19 </s>⟧" in report.examples
    assert "only 12 examples" in report.notes[-1]
    assert "14⟦ 15" in str(report)
    assert "\x1b" not in str(report)
    assert "14\x1b[32m⟦ 15 16 17 18 19 </s>⟧\x1b[0m" in coloured(str(report))
    for wrong in (-1, 1.5, "2", True):
        with pytest.raises(outsan.OutsanError, match="Pass the number of examples"):
            outsan.rehearse(build, show=wrong)


@pytest.mark.newest
def test_an_examples_text_stays_text():
    words = ["\x1b[2J", "\n::error::x", "##[error]", "]]></failure>", "\x00", "⟧", "\u202e", "%0A"]
    rows = [[START, *range(ZERO + 20, ZERO + 28), *count(first), END] for first in range(12, 16)]
    report = outsan.rehearse(run(rows, masking_pad(pad_token="</s>", words=words)), show=1)
    escaped = r"\x1b[2J \n::error::x ##[error] ]]></failure> \x00 \u27e7 \u202e %0A"
    assert escaped in report.examples[0]
    assert escaped in report.findings[0].example
    assert str(report).count(escaped) == 2

    document = json.loads(report.to_json())
    assert (document["examples"], document["findings"][0]["example"]) == (
        list(report.examples),
        report.findings[0].example,
    )
    suite = ElementTree.fromstring(formats.junit(report, CODES, lambda finding: True))
    assert escaped in suite.find("*/system-out").text
    assert escaped in suite.find("*/*/failure").text
    lines = formats.github(report).splitlines()
    (command,) = [line for line in lines if line.lstrip().startswith("::error")]
    assert "%250A" in command
    assert not any("##[" in line for line in lines if line != command)
