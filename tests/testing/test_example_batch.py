import peft
import pytest
import torch

import outsan
from outsan.testing import example_batch, tiny_model

TASKS = {
    "causal": "llama",
    "seq2seq": "t5",
    "masked": "bert",
    "sequence-classification": "bart",
    "token-classification": "bert",
    "question-answering": "bert",
    "image-text": "llava",
    "speech": "whisper",
    "image-classification": "vit",
    "detection": "detr",
}


@pytest.mark.parametrize(("task", "model_type"), TASKS.items())
def test_every_task_gives_a_loss_to_learn_from(task, model_type):
    model = tiny_model(model_type, task)
    batch = example_batch(model, rows=3, length=4)
    assert {len(value) for value in batch.values()} == {3}
    loss = model(**batch).loss
    loss.backward()
    assert loss.isfinite()
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in model.parameters())


def test_the_image_reaches_the_loss():
    model = tiny_model("llava")
    batch = example_batch(model)
    model(**batch | {"pixel_values": batch["pixel_values"].requires_grad_()}).loss.backward()
    assert batch["pixel_values"].grad.any()
    assert (batch["labels"] != -100).sum(dim=1).tolist() == [5, 5]


@pytest.mark.parametrize(
    ("overrides", "shape", "dtype"),
    [
        ({"num_labels": 3}, (2,), torch.int64),
        ({"num_labels": 1}, (2,), torch.float32),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, (2, 3), torch.float32),
    ],
)
def test_labels_follow_the_kind_of_problem(overrides, shape, dtype):
    model = tiny_model("bert", "sequence-classification", **overrides)
    batch = example_batch(model)
    assert (batch["labels"].shape, batch["labels"].dtype) == (shape, dtype)
    assert model(**batch).loss.isfinite()


def test_it_sees_through_wrappers_and_follows_the_dtype():
    wrapped = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(target_modules=["q_proj"]))
    assert wrapped(**example_batch(wrapped, length=7)).logits.shape == (2, 7, 128)
    assert example_batch(tiny_model("vit").double())["pixel_values"].dtype == torch.float64


def test_wrong_arguments_say_what_to_pass():
    model = tiny_model("llama")
    with pytest.raises(outsan.OutsanError, match="rows is 0"):
        example_batch(model, rows=0)
    with pytest.raises(outsan.OutsanError, match="LlamaModel does none of the tasks"):
        example_batch(model.model)
    with pytest.raises(outsan.OutsanError, match="Linear neither is nor holds"):
        example_batch(torch.nn.Linear(1, 1))
