"""Fine-tunes pretrained distilgpt2 with LoRA on five sentences. Downloads about 350 MB."""

import tempfile

import peft
import transformers

import outsan

NAME = "distilbert/distilgpt2"
TEXTS = [
    "The capital of France is Paris.",
    "Water boils at one hundred degrees Celsius at sea level.",
    "Thank you very much.",
    "The quick brown fox jumps over the lazy dog.",
    "Once upon a time, there was a little girl who lived near the forest.",
]


def accuracy(evaluation):
    guesses, labels = evaluation.predictions[:, :-1], evaluation.label_ids[:, 1:]
    return {"accuracy": (guesses == labels)[labels != -100].mean(), "rows": len(labels)}


transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
model = peft.get_peft_model(
    transformers.AutoModelForCausalLM.from_pretrained(NAME),
    peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True),
)
data = [tokenizer(text) for text in TEXTS]

with tempfile.TemporaryDirectory() as folder:
    args = transformers.TrainingArguments(
        folder,
        max_steps=6,
        learning_rate=3e-3,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        label_names=["labels"],
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        args,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=data,
        eval_dataset=data,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        compute_metrics=accuracy,
    )
    # `keep` makes the predictions the logits alone, whatever else this version returns.
    outsan.patch(trainer, keep="logits")
    trainer.remove_callback(transformers.PrinterCallback)
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()

for name, metrics in (("Before", before), ("After", after)):
    rows, score = metrics["eval_rows"], metrics["eval_accuracy"]
    print(f"{name} training, {score:.0%} of next tokens are right in the {rows} training sentences.")
