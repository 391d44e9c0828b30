"""The Hub is read and never written, trackers do not start, and training opens no other connection."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from outsan.scripts.confinement.overlay import Overlay, is_within, mode_of
from outsan.scripts.confinement.programs import callers
from outsan.scripts.hooks import Table, Wrapper

TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_UPLOADS = ["upload_file", "upload_folder", "upload_large_folder", "preupload_lfs_files", "create_commit"]
_UPLOADS += [f"{verb}_{what}" for verb in ("create", "delete") for what in ("repo", "branch", "tag")]
_UPLOADS += ["delete_file", "delete_files", "delete_folder", "move_repo", "super_squash_history"]
_UPLOADS += ["update_repo_settings", "update_repo_visibility", "create_pull_request"]
# These read the repository before they write to it, and it may not exist. transformers copies the method.
_PUSHERS = {
    "transformers.utils.hub": ["PushToHubMixin"],
    "transformers.modeling_utils": ["PreTrainedModel"],
    "transformers.tokenization_utils_base": ["PreTrainedTokenizerBase"],
    "transformers.configuration_utils": ["PretrainedConfig"],
    "transformers.processing_utils": ["ProcessorMixin"],
    "datasets": ["Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"],
    "sentence_transformers": ["SentenceTransformer", "CrossEncoder", "SparseEncoder"],
    "huggingface_hub.repocard": ["RepoCard"],
}
_HUB_CLIENTS = ("huggingface_hub.", "transformers.utils.hub")
# They find free ports and reach other ranks. The process group's own connections are native.
_LAUNCHERS = {"torch", "accelerate", "multiprocessing", "multiprocess"}


def hub_caches(variables: Mapping[str, str]) -> list[str]:
    """Where downloads go under these environment variables."""
    home = Path(
        variables.get("HF_HOME") or Path(variables.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    )
    hub = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or home / "hub"
    caches = [hub, variables.get("HF_XET_CACHE") or home / "xet", variables.get("TRANSFORMERS_CACHE")]
    return [str(Path(cache).expanduser().resolve()) for cache in caches if cache]


class Network:
    def __init__(self, overlay: Overlay, caches: list[str] | None, begun: Path) -> None:
        """`caches` are the only ones that the second net lets a download change, if there is such a net."""
        self._overlay, self._journal = overlay, overlay.journal
        self._caches, self._begun = caches, str(begun)

    def table(self) -> Table:
        api = {f"{owner}{name}": partial(self._skip, name) for name in _UPLOADS for owner in ("", "HfApi.")}
        push = partial(self._skip, "push_to_hub")
        return {
            **{key: {f"{name}.push_to_hub": push for name in names} for key, names in _PUSHERS.items()},
            "huggingface_hub.hf_api": api,
            "huggingface_hub.file_download": {"hf_hub_download": self._download},
            "huggingface_hub._snapshot_download": {"snapshot_download": self._download},
            "requests": {"Session.send": self._send},
            **{client: {"Client.send": self._send} for client in ("httpx", "httpx2")},
            "transformers.trainer_callback": {"CallbackHandler.add_callback": self._add_callback},
            "wandb": {"init": self._start_wandb, "login": lambda *_, **__: True},
            "mlflow": dict.fromkeys(("set_tracking_uri", "set_registry_uri"), lambda *_, **__: None),
        }

    def _skip(self, name: str, _: Wrapper, /, *args: Any, **options: Any) -> _Skipped:
        repository = options.get("repo_id") or next((arg for arg in args if isinstance(arg, str)), "")
        self._journal.note("uploads", f"{name} {repository}".strip())
        return _Skipped(repository)

    def _add_callback(self, original: Wrapper, /, handler: object, callback: object) -> None:
        """Every callback passes here before it is built, whether `report_to` or the script names it."""
        cls = callback if isinstance(callback, type) else type(callback)
        if any(base.__module__.startswith("transformers.integrations") for base in cls.__mro__):
            self._journal.note("uploads", f"the tracker {cls.__name__}")
        else:
            original(handler, callback)

    def _start_wandb(self, original: Wrapper, /, *args: Any, **options: Any) -> Any:
        self._journal.note("uploads", "the tracker wandb")
        return original(*args, **options | {"mode": "disabled"})

    def _download(self, original: Wrapper, /, *args: Any, **options: Any) -> Any:
        """Only a download changes a real cache. A model that the script saves there does not."""
        from huggingface_hub import constants

        cache = str(Path(options.get("cache_dir") or constants.HF_HUB_CACHE).expanduser().resolve())
        is_writable = self._caches is None or any(is_within(cache, known) for known in self._caches)
        if is_writable and not options.get("local_dir"):
            with self._overlay.suspended():
                result = original(*args, **options | {"cache_dir": cache})
            if not isinstance(result, str) or Path(result).exists():  # The script's own changes can hide it.
                return result
        return original(*args, **options)

    def _send(self, original: Wrapper, /, client: Any, request: Any, **options: Any) -> Any:
        address = str(request.url).partition("?")[0]
        writes = request.method not in ("GET", "HEAD") and "/paths-info/" not in address
        if _in_hub_client() and writes:
            raise self._journal.refuse(f"send {request.method} {address}")
        if mode_of(self._begun) and not _in_hub_client():  # Its connection may be open already.
            raise self._journal.refuse(
                f"connect to {address.partition('://')[2].split('/')[0].split('@')[-1]}"
            )
        return original(client, request, **options)

    def check_connection(self, connection: socket.socket, address: Any) -> None:
        if connection.family in (socket.AF_INET, socket.AF_INET6) and address is not None:
            self._check(address[0], address[1])

    def check_lookup(self, host: Any, port: Any, *_: Any) -> None:
        """Offline, the lookup would fail before the connection is refused, as if by the script's fault."""
        if port and host not in (None, "", "localhost", socket.gethostname()):
            self._check(os.fsdecode(host), port)

    def _check(self, host: str, port: object) -> None:
        if mode_of(self._begun) and not _in_hub_client():
            packages = (name.partition(".")[0] for name in callers())
            if next((name for name in packages if name not in ("outsan", "socket")), None) not in _LAUNCHERS:
                raise self._journal.refuse(f"connect to {host}:{port}")


def _in_hub_client() -> bool:
    return any(name.startswith(_HUB_CLIENTS) for name in callers())


class _Skipped(str):
    """Stands for the address, the commit or the future that an upload returns."""

    pr_url = pr_revision = None

    @property
    def repo_id(self) -> str:
        return str(self)

    url = repo_url = commit_url = oid = repo_id

    def done(self) -> bool:
        return True

    def result(self, timeout: object = None) -> _Skipped:
        return self
