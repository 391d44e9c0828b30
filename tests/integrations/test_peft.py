import peft
import pytest

import outsan
from tests.founding import with_lora
from tests.same import assert_same
from tests.trainers import collate, llama, make_trainer, run_directly, stack, texts


def with_prefix(model, **options):
    return peft.get_peft_model(model, peft.PrefixTuningConfig(num_virtual_tokens=3, **options))


def asking_for_attentions(examples):
    return collate(examples) | {"output_attentions": True}


@pytest.mark.parametrize("adapt", [with_lora, with_prefix])
def test_an_adapter_trains_and_evaluates(adapt):
    model = adapt(llama(), task_type="CAUSAL_LM")
    args = {"label_names": ["labels"], "max_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    with pytest.raises(RuntimeError, match="must match"):
        make_trainer(model, args=args, data_collator=asking_for_attentions).evaluate()
    trainer = outsan.patch(
        make_trainer(model, args=args, data_collator=asking_for_attentions), keep=["logits", "attentions.0"]
    )
    trainer.train()
    outputs = run_directly(model, texts(), asking_for_attentions)
    expected = {
        "logits": stack(out.logits for out in outputs),
        "attentions.0": stack(out.attentions[0] for out in outputs),
    }
    assert len(expected["logits"]) == 7
    assert_same(trainer.compute_metrics.last.predictions, expected)
