"""Real libraries in the sandbox, with relative and absolute paths. Many write from native code."""

import sqlite3

import pytest

from tests.gate.conftest import guarded
from tests.gate.projects import MODEL, new_sandbox


def test_a_run_in_a_folder_with_results(project, net):
    import transformers

    base = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=8, n_positions=8)
    transformers.GPT2LMHeadModel(base).save_pretrained("base_model")
    result = project.run_twice("""
        from tokenizers import Tokenizer, models
        shutil.rmtree(at("out"))
        words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(at("out"))
        assert transformers.PreTrainedTokenizerFast.from_pretrained(at("out"))("b").input_ids == [1]
        log = open(at("runs.log"), "w")
        model = AutoModelForCausalLM.from_pretrained(at("base_model"))
        model.resize_token_embeddings(9)
        model.save_pretrained(at("base_model"))
        assert AutoModelForCausalLM.from_pretrained(at("base_model")).config.vocab_size == 9

        class Callback(TrainerCallback):
            def on_save(self, args, state, control, model, **_):
                print(state.global_step, file=log, flush=True)
                model.save_pretrained(at("best_model"))
                os.system(f"rm -rf {at('latest')} && cp -r {at('out')} {at('latest')}")

        def trainer(steps):
            args = TrainingArguments(at("out"), max_steps=steps, save_steps=1, save_total_limit=2)
            data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
            return Trainer(tiny(steps), args, train_dataset=data, callbacks=[Callback()])

        trainer(2).train()
        resumed = trainer(3)
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # For an old release's random state.
        try:
            resumed.train(resume_from_checkpoint=True)
        finally:
            resumed.save_model(at("out"))
        assert open(at("runs.log")).read().split() == ["1", "2", "3"]
        assert {name for name in os.listdir(at("out")) if "-" in name} == {"checkpoint-2", "checkpoint-3"}
        assert same(resumed.model, AutoModelForCausalLM.from_pretrained(at("out")))
        assert same(resumed.model, AutoModelForCausalLM.from_pretrained(at("best_model")))
    """)
    assert {"base_model/model.safetensors", "best_model/model.safetensors", "runs.log"} < set(
        result.overwrites
    )
    assert result.refused == []


def test_a_real_model_is_loaded_from_where_it_was_moved(project, net):
    scope = {}
    exec(MODEL, scope)
    scope["tiny"](0).save_pretrained("base_model")
    project.run_twice("""
        os.rename(at("base_model"), at("backup"))
        tiny(1).save_pretrained(at("base_model"))
        assert same(tiny(0), AutoModelForCausalLM.from_pretrained(at("backup")))
        shutil.rmtree(at("base_model"))
        shutil.move(at("backup"), at("base_model"))
    """)


def test_peft(project, net):
    pytest.importorskip("peft")
    source = """
        import peft
        model = peft.get_peft_model(tiny(0), peft.LoraConfig(r=1, init_lora_weights=False))
        model.save_pretrained(at("out"))
        assert same(model, peft.PeftModel.from_pretrained(tiny(0), at("out")))
    """
    project.run_twice(source)


@pytest.mark.newest
def test_torch_and_numpy(project, net):
    project.run_twice("""
        import numpy as np, torch.distributed.checkpoint as dcp
        path, values = at("out/train.log"), torch.arange(3.0) + len(ROOT)
        torch.save(values, path)
        assert torch.load(path).equal(values) and torch.load(path, mmap=True).equal(values)
        torch.jit.trace(torch.nn.ReLU(), values).save(path)
        assert torch.jit.load(path)(values).equal(values)
        dcp.save({"w": values}, checkpoint_id=at("best_model"))
        dcp.load(loaded := {"w": torch.zeros(3)}, checkpoint_id=at("best_model"))
        assert loaded["w"].equal(values)
        with torch.profiler.profile() as profile:
            values.sum()
        profile.export_chrome_trace(at("runs.log"))
        assert "traceEvents" in open(at("runs.log")).read()
        values.numpy().tofile(path)
        np.memmap(path, np.float32)[0] = 7
        torch.from_file(path, shared=True, size=3)[1] = 8
        np.savetxt(path, np.fromfile(path, np.float32))
        assert np.loadtxt(path).tolist() == [7, 8, values[2]]
    """)


def test_tokenizers(project, net):
    source = """
        import sentencepiece, tokenizers
        open(at("runs.log"), "w").write("some words to learn from\\n" * 5)
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train([at("runs.log")], show_progress=False)
        files = tokenizer.save_model(at("out"))
        assert files == [at("out/vocab.json"), at("out/merges.txt")]
        assert tokenizers.ByteLevelBPETokenizer.from_file(*files).encode("some").tokens == ["some"]
        sentencepiece.SentencePieceTrainer.train(
            input=at("runs.log"), model_prefix=at("out/pieces"), model_type="char", minloglevel=2
        )
        flags = f"--input={at('runs.log')} --model_prefix={at('line')} --model_type=char --minloglevel=2"
        sentencepiece.SentencePieceTrainer.train(flags)
        for name in ("out/pieces.model", "line.model"):
            assert "w" in sentencepiece.SentencePieceProcessor(at(name)).encode("words", out_type=str)
    """
    project.run_twice(source)


@pytest.mark.newest
def test_sqlite(project, net):
    database = sqlite3.connect("runs.db", isolation_level=None)
    database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE runs (n); INSERT INTO runs VALUES (1)")
    project.run_twice("""
        import sqlite3
        database = sqlite3.connect(at("runs.db"), isolation_level=None)
        database.execute("INSERT INTO runs VALUES (1)")
        database.close()
        database = sqlite3.connect(f"file:{at('runs.db')}?mode=ro", uri=True)
        assert database.execute("SELECT count(*) FROM runs").fetchone() == (3 if ROOT else 2,)
    """)
    with (
        new_sandbox() as sandbox,
        sandbox.active(),
        pytest.raises(sqlite3.OperationalError, match="readonly"),
    ):
        database.execute("INSERT INTO runs VALUES (1)")
    database.execute("INSERT INTO runs VALUES (1)")
    assert database.execute("SELECT count(*) FROM runs").fetchone() == (2,)


@pytest.mark.newest
def test_a_native_writer_that_is_not_known(project, net):
    result = project.run("""
        import ctypes, os
        from outsan.gate.sandbox import excuse
        if ctypes.CDLL(None, use_errno=True).creat(b"runs.log", 0o600) < 0:
            print("refused", bool(excuse(RuntimeError(os.strerror(ctypes.get_errno())))))
        else:
            print("redirected", os.path.getsize("runs.log"))
    """)
    assert result.output == ("refused True\n" if net else "redirected 0\n")


@pytest.mark.newest
@guarded
@pytest.mark.parametrize("call", ["chmod(path, 0)", "utimes(path, None)", "chown(path, -1, -1)"])
def test_native_code_changes_no_mode_time_or_owner(project, net, call):
    result = project.run(f"""
        import ctypes, os, tempfile
        own, link = os.fsencode(tempfile.mkstemp()[1]), os.fsencode(tempfile.mktemp())
        ctypes.CDLL(None).symlink(os.fsencode(os.path.abspath("runs.log")), link)
        print([ctypes.CDLL(None).{call} for path in (b"runs.log", link, own)])
    """)
    assert result.output == "[-1, -1, 0]\n"
    assert result.refused == ([f"change {project.folder}/runs.log"] if net == "seccomp" else [])


@pytest.mark.newest
def test_a_file_that_an_unknown_native_reader_misses_is_not_the_scripts_fault(project, net):
    project.run("""
        import ctypes, os
        from outsan.gate.sandbox import excuse
        open("out/new.bin", "w").close()
        for path, exists in [(os.path.abspath("out/new.bin"), True), ("out/other.bin", False)]:
            assert ctypes.CDLL(None).access(path.encode(), 0) < 0
            assert bool(excuse(RuntimeError(f"cannot open {path}: No such file or directory"))) == exists
        assert not excuse(ValueError("out/new.bin is not a valid archive"))
    """)
