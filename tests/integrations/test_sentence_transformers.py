import warnings

import datasets
import pytest
import sentence_transformers as st
import torch
import transformers

import outsan
from tests.integrations.words import sentences, tokenizer
from tests.ranks import run_on_ranks
from tests.same import assert_same
from tests.trainers import OWN_LOSS, arguments, untimed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=32, **sizes)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def train(folder, patched):
    from sentence_transformers import evaluation, losses

    model = st.SentenceTransformer(folder, device="cpu")
    anchors, positives = sentences(0, 8), sentences(1, 8)
    data = datasets.Dataset.from_dict({"anchor": anchors, "positive": positives})
    evaluator = evaluation.EmbeddingSimilarityEvaluator(anchors, positives, list(range(8)), write_csv=False)
    options = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "ddp_find_unused_parameters": True}
    trainer = st.SentenceTransformerTrainer(
        model,
        arguments(st.SentenceTransformerTrainingArguments, **options),
        train_dataset=data,
        eval_dataset=data,
        loss=losses.MultipleNegativesRankingLoss(model),
        evaluator=evaluator,
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (outsan.patch(trainer) if patched else trainer).train()
        output = trainer.evaluation_loop(trainer.get_eval_dataloader(), "Evaluation")
    ours = [str(each.message) for each in caught if each.category is outsan.OutsanWarning]
    assert [message.startswith(OWN_LOSS) for message in ours] == [True] * patched
    assert output.num_samples == 8
    assert {"eval_loss", "eval_spearman_cosine"} <= output.metrics.keys()
    return (
        [untimed(entry) for entry in trainer.state.log_history],
        untimed(output.metrics),
        dict(model.state_dict()),
    )


def test_one_process(folder):
    assert_same(train(folder, True), train(folder, False))


def test_two_processes(folder):
    assert_same(run_on_ranks(2, train, folder, True), run_on_ranks(2, train, folder, False))
