"""What a script sees of CUDA under `--tiny`, and where its tensors go."""

import copy
import importlib
import pickle
import runpy
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch.utils.checkpoint import checkpoint

from outsan.gate.on_cpu.twins import tiny_twins
from tests.gate.counting import llama, tokenizer
from tests.gate.runs import run_of

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="shows that the calls fail without a GPU")


def run_script(folder, source):
    (folder / "script.py").write_text("import torch\n" + textwrap.dedent(source))
    return runpy.run_path(str(folder / "script.py"))


def test_every_way_of_asking_gets_the_same_answer(tmp_path):
    source = """
        import transformers
        if torch.cuda.is_available():
            major = torch.cuda.get_device_capability()[0]
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        seen = [
            major >= 8,
            device.type == "cuda",
            torch.cuda.device_count() == 1,
            torch.version.cuda.split(".")[0].isdecimal(),
            transformers.utils.is_torch_cuda_available(),
            not hasattr(torch, "accelerator") or torch.accelerator.current_accelerator().type == "cuda",
        ]
    """
    with pytest.raises(NameError):
        run_script(tmp_path, source)
    with tiny_twins(print):
        assert run_script(tmp_path, source)["seen"] == [True] * 6
    assert not torch.cuda.is_available()
    assert not transformers.utils.is_torch_cuda_available()


@pytest.mark.newest
def test_each_rank_has_a_gpu(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with tiny_twins(print):
        torch.cuda.set_device("cuda:1")
        assert (torch.cuda.device_count(), torch.cuda.current_device()) == (2, 1)


@pytest.mark.newest
@pytest.mark.parametrize("name", ["bitsandbytes", "kernels_of_mine"])
def test_a_library_beside_the_script_is_no_part_of_it(tmp_path, monkeypatch, name):
    """That is where `pip install --target .` puts it."""
    files = {
        f"{name}/__init__.py": f"from {name}.backend import on_gpu",
        f"{name}/backend.py": "import torch, bitsandbytes\non_gpu = torch.cuda.is_available()",
        "bitsandbytes/__init__.py": "from bitsandbytes.backend import on_gpu",
        "bitsandbytes/backend.py": "import torch\non_gpu = torch.cuda.is_available()",
    }
    files[f"{name}-1.dist-info/RECORD"] = "".join(f"{path},,\n" for path in files)
    files["settings_of_mine.py"] = "import torch\non_gpu = torch.cuda.is_available()"
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with tiny_twins(print):
            assert [importlib.import_module(each).on_gpu for each in (name, "settings_of_mine")] == [
                False,
                True,
            ]
    finally:
        for key in [key for key in sys.modules if key.startswith((name, "bitsandbytes", "settings_of_mine"))]:
            del sys.modules[key]


def by_default(enter):
    try:
        enter()
        return torch.ones(2)
    finally:
        torch.set_default_device(None)


def within(context):
    with context:
        return torch.ones(2)


def loaded(save, load):
    save({"x": torch.ones(2)}, "file")
    return load("file")["x"]


def recomputed(reentrant):
    weight = torch.ones(2, requires_grad=True)
    checkpoint(lambda x: x * torch.ones(2, device="cuda"), weight, use_reentrant=reentrant).sum().backward()
    return weight.grad


def in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.ones, 2, device="cuda").result()


def on_a_stream():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        ones = torch.ones(2).pin_memory().to("cuda", non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    ones.record_stream(side)
    side.record_event(end).synchronize()
    assert start.elapsed_time(end) >= 0
    return ones


ONES = {
    "a factory": lambda: torch.ones(2, device="cuda"),
    "a number": lambda: torch.tensor([1.0, 1.0], device=0),
    "a device from a number": lambda: torch.zeros(1).new_ones(2, device=torch.device(0)),
    "pinned": lambda: torch.ones(2, pin_memory=True),
    "to": lambda: torch.ones(2).double().to("cuda:1", torch.float32),
    "cuda": lambda: torch.ones(2).cuda(0),
    "a module": lambda: torch.nn.LayerNorm(2, device="cuda").to(0).cuda().weight,
    "a type": lambda: torch.cuda.LongTensor([1, 1]).type("torch.cuda.FloatTensor"),
    "the default device": lambda: by_default(lambda: torch.set_default_device("cuda")),
    "a device's context": lambda: within(torch.device("cuda")),
    "a selected device": lambda: within(torch.cuda.device(0)),
    "map_location": lambda: loaded(torch.save, lambda file: torch.load(file, map_location="cuda:0")),
    "a mapping function": lambda: loaded(torch.save, lambda file: torch.load(file, lambda s, _: s.cuda(0))),
    "safetensors": lambda: loaded(safetensors.torch.save_file, lambda f: safetensors.torch.load_file(f, 0)),
    "checkpointing": lambda: recomputed(False),
    "reentrant checkpointing": lambda: recomputed(True),
    "a thread": in_a_thread,
    "streams and events": on_a_stream,
}


@pytest.mark.newest
@pytest.mark.parametrize("name", ONES)
def test_a_tensor_for_the_gpu_is_on_the_cpu(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with tiny_twins(print):
        ones = ONES[name]()
    assert (ones.device.type, ones.dtype, ones.tolist()) == ("cpu", torch.float32, [1, 1])
    with pytest.raises((AssertionError, RuntimeError, TypeError, safetensors.SafetensorError)):
        ONES[name]()


@pytest.mark.newest
def test_a_generator_draws_what_the_cpus_does():
    with tiny_twins(print):
        generator = torch.Generator(device="cuda").manual_seed(3)
        assert isinstance(generator, torch.Generator)
        assert isinstance(torch.default_generator, torch.Generator)
        copies = [generator, copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))]
        drawn = [torch.rand(3, device="cuda", generator=each).tolist() for each in copies]
    assert drawn == [torch.rand(3, generator=torch.Generator().manual_seed(3)).tolist()] * 3


@pytest.mark.newest
@pytest.mark.filterwarnings("ignore:.*(CUDA|cuda)")
def test_autocast_for_cuda_mixes_dtypes():
    def mixed():
        with torch.autocast("cuda"):
            low = torch.ones(2, 2) @ torch.ones(2, 2).bfloat16()
            with torch.cuda.amp.autocast(enabled=False):
                return low.dtype, (torch.ones(2, 2) @ torch.ones(2, 2)).dtype

    with pytest.raises(RuntimeError, match="dtype"):
        mixed()
    with tiny_twins(print):
        assert mixed() == (torch.bfloat16, torch.float32)


@pytest.mark.newest
def test_other_devices_stay():
    with tiny_twins(print), torch.device("meta"):
        assert torch.ones(2).is_meta
        assert torch.ones(2, device="cpu").to("meta").is_meta


@pytest.mark.parametrize("device", [0, "cuda"])
def test_a_device_that_is_handed_to_a_pipeline(device):
    def generate(device):
        writer = transformers.pipeline("text-generation", llama(), tokenizer=tokenizer(), device=device)
        return writer("1 2 3", max_new_tokens=2, do_sample=False)

    with tiny_twins(print):
        texts = generate(device)
    assert texts == generate("cpu")


def test_embeddings_that_are_resized_before_the_preparation_for_4_bits(tmp_path):
    llama().config.save_pretrained(tmp_path)
    with tiny_twins(print):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True)
        )
        model.resize_token_embeddings(40)
        model = peft.prepare_model_for_kbit_training(model)
        assert model.is_gradient_checkpointing
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
        arguments = {"gradient_checkpointing": True, "eval_strategy": "no", "max_steps": 1}
        run_of(tmp_path, model, arguments=arguments | {"save_strategy": "no"}).train()
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
