"""What an example generates does not depend on its batch."""

import string

import pytest
import torch
import transformers

import outsan
from outsan.testing import example_batch
from tests.predictions.test_padding import watched
from tests.predictions.test_values import alone, assert_close, on_the_left, seeded
from tests.trainer import models
from tests.trainers import collate, llama, make_trainer, texts

ENDING = {"max_new_tokens": 6, "eos_token_id": list(range(1, 32, 3)), "pad_token_id": 0}
AS_DICT = {"return_dict_in_generate": True}


def varied(model):
    """With larger weights, a random model generates other tokens for each example."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(0, 0.5, generator=torch.Generator().manual_seed(weight.numel()))
    return model


def generating(model, data, collator=collate, size=3):
    args = {"predict_with_generate": True, "per_device_eval_batch_size": size}
    return make_trainer(model, data, cls=transformers.Seq2SeqTrainer, args=args, data_collator=collator)


def generated_alone(model, **options):
    return [model.generate(**collate([each]), **options) for each in texts(labels=False)]


def without_a_mask(examples):
    return {"input_ids": collate(examples)["input_ids"]}


def setup(kind):
    if kind == "decoder":
        return generating(varied(llama()), texts(labels=False), on_the_left)
    return generating(varied(models.t5()), texts())


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=["greedy", "beams"]
)
@pytest.mark.parametrize("kind", ["decoder", "seq2seq"])
def test_sequences_and_scores(kind, options):
    trainer, options = setup(kind), options | ENDING | AS_DICT | {"output_scores": True}
    direct = generated_alone(trainer.model, **options)
    assert len({len(each.scores) for each in direct}) > 1 or "num_beams" in options

    assert_close(
        outsan.predict(trainer, **options).column("sequences"), [each.sequences.squeeze(0) for each in direct]
    )
    found = outsan.predict(trainer, keep="scores", **options)
    assert_close(found.column("scores"), [torch.stack(each.scores, 1).squeeze(0) for each in direct])
    if kind == "seq2seq":
        assert_close(found.column("labels"), [each["labels"] for each in texts()])
        assert_close(found.column("loss"), [alone(trainer.model, each).loss for each in texts()])


@pytest.mark.parametrize("kind", ["decoder", "seq2seq"])
def test_hidden_states_of_each_step(kind):
    trainer, options = setup(kind), ENDING | AS_DICT | {"output_hidden_states": True}
    name = "hidden_states" if kind == "decoder" else "decoder_hidden_states"
    direct = [each[name] for each in generated_alone(trainer.model, **options)]
    assert len(set(map(len, direct))) > 1
    found = outsan.predict(trainer, keep=[name, f"{name}.-1.0"], **options)
    expected = [tuple(tuple(layer[0] for layer in step) for step in steps) for steps in direct]
    assert_close(found.column(name), expected)
    assert_close(found.column(f"{name}.-1.0"), [steps[-1][0] for steps in expected])


@pytest.mark.parametrize(
    ("kind", "collator", "options"),
    [
        ("gpt2", collate, {"max_new_tokens": 4}),
        ("bart", on_the_left, {"max_new_tokens": 4}),
        ("gpt2", on_the_left, {"max_length": 10}),
        ("gpt2", without_a_mask, {"max_new_tokens": 4}),
        ("gpt2", on_the_left, {"max_new_tokens": 4, "min_length": 7}),
        ("gpt2", on_the_left, {"max_new_tokens": 4, "repetition_penalty": 2.0}),
    ],
    ids=["right prompts", "left sources", "max_length", "no mask", "min_length", "repetition_penalty"],
)
def test_padding_has_no_say_in_the_tokens(kind, collator, options):
    model, data = in_16_bits(varied(seeded(kind))), texts(labels=False)
    options = options | AS_DICT | {"pad_token_id": 0, "eos_token_id": 1, "output_scores": True}
    direct = generated_alone(model, **options)
    scores = [torch.cat(each.scores) for each in direct]
    if "repetition_penalty" not in options:  # The newest versions get that right by themselves.
        with pytest.raises(AssertionError):
            assert_close(list(torch.stack(model.generate(**collator(data), **options).scores, 1)), scores)

    found = outsan.predict(generating(model, data, collator, 7), keep=["sequences", "scores"], **options)
    assert_close(found.column("sequences"), [each.sequences[0] for each in direct])
    assert_close(found.column("scores"), scores)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_whispers_end_token(size):
    class EndAt(transformers.LogitsProcessor):
        """Ends each example after as many tokens as its first feature says."""

        def __call__(self, tokens, scores):
            scores[:, end] = torch.where(tokens.shape[1] >= lengths[0], 1e4, -1e4)
            return scores

    def note(_, args, kwargs):
        lengths[:] = [(args[0] if args else kwargs["input_features"])[:, 0, 0]]

    model, lengths, end = seeded("whisper"), [], 2
    model.generation_config.update(eos_token_id=end, pad_token_id=end, begin_suppress_tokens=None)
    model.generation_config.update(suppress_tokens=None, decoder_start_token_id=1)
    model.model.encoder.register_forward_pre_hook(note, with_kwargs=True)
    features = example_batch(model, rows=1)["input_features"][0]
    data = [{"input_features": torch.full_like(features, length)} for length in (4, 4, 3, 6, 5)]
    options = {"max_new_tokens": 8, "logits_processor": transformers.LogitsProcessorList([EndAt()])}
    direct = [model.generate(each["input_features"][None], **options)[0] for each in data]
    assert len(set(map(len, direct))) == 4

    sizes = []
    model.model.encoder.register_forward_hook(lambda _, __, output: sizes.append(len(output[0])))
    assert_close(outsan.predict(generating(model, data, size=size), **options).column("sequences"), direct)
    assert size != 2 or sizes.count(2) == 2


def in_16_bits(model):
    """One weight in 16 bits keeps predict from comparing tokens with a run alone, so its rules must hold."""
    model.lm_head.unused = torch.nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    return model


def letters():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(string.ascii_letters[:32])}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.skipif(not hasattr(transformers, "StopStringCriteria"), reason="has no stop strings")
@pytest.mark.parametrize("pad", [0, 1], ids=["own padding", "padded with the end token"])
def test_stop_strings(pad):
    model, sizes = watched(in_16_bits(varied(llama())))
    options = {"max_new_tokens": 6, "eos_token_id": 1, "pad_token_id": pad, "tokenizer": letters()}
    options["stop_strings"] = list(string.ascii_letters[3:32:4])
    direct = [each[0] for each in generated_alone(model, **options)]
    assert len({len(one) - len(other["input_ids"]) for one, other in zip(direct, texts(), strict=True)}) > 1
    found = outsan.predict(generating(model, texts(labels=False), on_the_left, 4), **options)
    assert_close(found.column("sequences"), direct)
    assert 3 in sizes


def test_a_stopping_criterion_that_reads_the_first_row():
    class Even(transformers.StoppingCriteria):
        def __call__(self, tokens, *_, **__):
            return tokens[0, -1] % 2 == 0

    model = in_16_bits(varied(llama()))
    options = {"max_new_tokens": 6, "stopping_criteria": transformers.StoppingCriteriaList([Even()])}
    found = outsan.predict(generating(model, texts(labels=False), on_the_left), **options)
    assert_close(found.column("sequences"), [each[0] for each in generated_alone(model, **options)])


def test_a_generation_config_that_leaves_the_end_token_to_the_model():
    model = in_16_bits(varied(llama()))
    model.generation_config.update(eos_token_id=ENDING["eos_token_id"], pad_token_id=0)
    options = {"generation_config": transformers.GenerationConfig(max_new_tokens=6)}
    found = outsan.predict(generating(model, texts(labels=False), on_the_left), **options)
    assert_close(found.column("sequences"), [each[0] for each in generated_alone(model, **options)])
