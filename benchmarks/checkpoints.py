"""Loading a checkpoint under `patch`, beside the plain Trainer.

The plain Trainer skips the weights that it cannot place, so it is timed in two ways in which it loads all:
the same files into a module of their layout, and the same model from a save by the model's own names.
The files are in the page cache, so no time for the disk hides what converting costs.
"""

import gc
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import outsan
from benchmarks.measuring import MIB, alone, duration, heading, peak_resident, race, row, verdict

SIZES = {"hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8}
MODELS = {
    "Llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=2048)),
    "ViT-base": lambda: transformers.ViTForImageClassification(transformers.ViTConfig()),
    "Mixtral": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SIZES, intermediate_size=1024)
    ),
    "Qwen3-MoE": lambda: transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(**SIZES, vocab_size=32000, num_experts=32, moe_intermediate_size=256)
    ),
}
CASES = [*((name, "50GB") for name in MODELS), ("Mixtral", "200MB")]


def laid_out_as(folder):
    """A module whose weights have the names and the shapes that are in the files."""
    root = torch.nn.Module()
    for file in folder.glob("*.safetensors"):
        for key, tensor in load_file(file).items():
            module, (*path, name) = root, key.split(".")
            for step in path:
                if not hasattr(module, step):
                    module.add_module(step, torch.nn.Module())
                module = getattr(module, step)
            module.register_parameter(name, torch.nn.Parameter(tensor.clone()))
    return root


def trainer_for(model, folder):
    trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, use_cpu=True))
    trainer.state.best_model_checkpoint = str(folder)
    return trainer


def measure(name, shard):
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model = MODELS[name]()
    with tempfile.TemporaryDirectory() as root:
        usual, native = Path(root, "usual"), Path(root, "native")
        model.save_pretrained(usual, max_shard_size=shard)
        model.save_pretrained(native, max_shard_size=shard, save_original_format=False)
        loads = {
            "outsan": outsan.patch(trainer_for(model, usual))._load_best_model,
            "same files": trainer_for(laid_out_as(usual), usual)._load_best_model,
            "same model": trainer_for(model, native)._load_best_model,
        }
        gc.freeze()  # Trainer collects cycles after each shard, which would hide any difference.
        peaks = {who: peak_resident(load) for who, load in loads.items()}
        files = [file.stat().st_size for file in usual.glob("*.safetensors")]
        return race(loads, rounds=15, clock=time.process_time), peaks, files


def main():
    peers = ("same files", "same model")
    columns = ("checkpoint", "CPU time", *(f"over plain, {peer}" for peer in peers), "added to plain's peak")
    heading("Loading a checkpoint under patch", columns)
    for name, shard in CASES:
        times, peaks, files = alone(measure, name, shard)
        added = peaks["outsan"] - min(peaks[peer] for peer in peers)
        ratios = [times["outsan"] / times[peer] for peer in peers]
        row(
            f"{name}, {sum(files) / MIB:,.0f} MiB in {len(files)}",
            duration(times["outsan"]),
            *(verdict(f"{ratio:.2f}, at most 1.2", ratio <= 1.2) for ratio in ratios),
            verdict(f"{added / MIB:.0f} MiB, at most {max(files) / MIB:,.0f}", added <= max(files)),
        )
