"""Connections, downloads and uploads, against a server that stands in for the Hub."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from outsan.gate.sandbox import hub


@pytest.fixture
def server(project, tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            server.requests.append(self.command)
            server.downloads += self.command == "GET" and "/resolve/" in self.path
            self.send_response(200)
            for header in {"X-Repo-Commit": "a" * 40, "ETag": '"tag"', "Content-Length": "2"}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else b"{}")

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

        def log_message(self, *_):
            pass

    from huggingface_hub import constants, file_download, hf_api

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.downloads, address = [], 0, f"http://127.0.0.1:{server.server_port}"
        for name, value in {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "hub")}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_the_hub_is_read_during_training(project, net, server, tmp_path):
    result = project.run("""
        import os, urllib.request, huggingface_hub, torch
        from outsan.gate.sandbox import training_has_begun
        address = os.environ["HF_ENDPOINT"]
        training_has_begun()
        assert urllib.request.urlopen(address, b"a message").status == 200
        assert len(list(torch.utils.data.DataLoader(range(2), num_workers=1))) == 2
        path = huggingface_hub.hf_hub_download("me/model", "config.json")
        open(path, "w").write("a twin")
        assert open(path).read() == "a twin"
        path = huggingface_hub.hf_hub_download("me/model", "other.json", local_dir="out")
        assert open("out/other.json").read() == "{}"
    """)
    assert (result.refused, result.uploads) == ([], [f"POST http://127.0.0.1:{server.server_port}"])
    assert "POST" not in server.requests
    assert [file.read_text() for file in (tmp_path / "hub").rglob("config.json")] == ["{}"]


def test_a_cache_that_the_script_names(project, net, server, tmp_path):
    source = f"""
        import huggingface_hub
        path = huggingface_hub.hf_hub_download("me/model", "config.json", cache_dir="{tmp_path}/own")
        assert open(path).read() == "{{}}"
        open(path, "w").write("a twin")
    """
    project.run(source)
    assert [file.read_text() for file in tmp_path.glob("own/*/snapshots/*/*")] in ([], ["{}"])
    for _ in range(2):
        server.downloads = 0
        project.run(source.replace('open(path, "w").write("a twin")', ""))
        assert [file.read_text() for file in tmp_path.glob("own/*/snapshots/*/*")] == ["{}"]
    assert server.downloads == 0


def test_nothing_is_uploaded(project, server):
    result = project.run("""
        import contextlib, huggingface_hub, torch, transformers
        config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=8)
        model = transformers.GPT2LMHeadModel(config)
        model.push_to_hub("me/model")
        huggingface_hub.upload_folder(repo_id="me/folder", folder_path="out")
        huggingface_hub.HfApi().delete_repo("me/old")
        with contextlib.suppress(KeyError):  # It reads the answer.
            huggingface_hub.HfApi().restart_space("me/space", token="none")
        args = transformers.TrainingArguments(
            "out", max_steps=1, save_steps=1, push_to_hub=True, hub_model_id="me/run", report_to=["wandb"]
        )
        data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}]
        trainer = transformers.Trainer(model, args, train_dataset=data)
        trainer.train()
        trainer.push_to_hub()
    """)
    assert set(server.requests) <= {"GET", "HEAD"}
    assert set(result.uploads) == {
        *("push_to_hub me/model", "upload_folder me/folder", "delete_repo me/old"),
        *("the tracker WandbCallback", "create_repo me/run", "upload_folder me/run"),
        f"POST {os.environ['HF_ENDPOINT']}/api/spaces/me/space/restart",
    }


def test_a_bucket_is_not_written(project, server):
    if not hasattr(pytest.importorskip("huggingface_hub").HfApi, "batch_bucket_files"):
        pytest.skip("has no buckets")
    result = project.run("""
        import huggingface_hub
        huggingface_hub.create_bucket("me/runs")
        huggingface_hub.batch_bucket_files("me/runs", add=[("runs.log", "log")], delete=["model.bin"])
    """)
    assert (server.requests, result.uploads) == ([], ["create_bucket me/runs", "batch_bucket_files me/runs"])


def test_the_caches_are_those_of_the_hubs_library():
    from huggingface_hub import constants

    assert hub.caches(os.environ)[0] == os.path.realpath(constants.HF_HUB_CACHE)
