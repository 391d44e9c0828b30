"""Libraries that open files in C, C++ or Rust. Each is handed the path on disk in place of the script's."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from outsan.gate.hooks import Table, Wrapper
from outsan.gate.sandbox.ledger import callers, real, without_secrets
from outsan.gate.sandbox.mirror import Mirror
from outsan.gate.sandbox.overlay import AS_ON_DISK, LARGEST_COPY, Overlay, mode_of

_REPLACE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_UPDATE = os.O_RDWR | os.O_CREAT


class Natives:
    def __init__(self, overlay: Overlay, is_guarded: bool) -> None:
        self._overlay, self._is_guarded = overlay, is_guarded

    def table(self) -> Table:
        def reads(position: int, name: str = "") -> Wrapper:
            return _translating(position, name, lambda path, _: self._readable(path))

        def writes(position: int, name: str = "", flags: int = _REPLACE) -> Wrapper:
            return _translating(position, name, lambda path, _: self._writable(path, flags))

        def opens(position: int, name: str = "") -> Wrapper:
            return _translating(position, name, self._by_mode)

        def vocabulary(original: Wrapper, /, *args: Any, **options: Any) -> Any:
            return reads(0, "vocab")(partial(reads(1, "merges"), original), *args, **options)

        return {
            "ctypes": {"CDLL.__init__": _translating(1, "name", self._library)},
            "_sqlite3": {"connect": self._connect},
            "numpy": {"memmap.__new__": self._map_array},
            "torch": {
                "_C.PyTorchFileWriter.__init__": writes(1),
                "_C.PyTorchFileReader.__init__": reads(1),
                "_C.ScriptModule.save": writes(1, "filename"),
                "_C.ScriptFunction.save": writes(1, "filename"),
                "_C._distributed_c10d.FileStore.__init__": writes(1, "file_name", flags=_UPDATE),
                "jit.load": reads(0, "f"),
                "from_file": _translating(0, "filename", self._mapped),
                "UntypedStorage.from_file": _translating(0, "filename", self._mapped),
                "autograd._ProfilerResult.save": writes(1),
            },
            "safetensors": {"serialize_file": writes(1, "filename"), "safe_open": reads(0, "filename")},
            "tokenizers": {
                "Tokenizer.save": writes(1, "path"),
                "Tokenizer.from_file": reads(0, "path"),
                "Tokenizer.train": reads(1, "files"),
                "models.Model.save": self._save_vocabulary,
                **{f"models.{name}.{method}": vocabulary for name in _MODELS for method in _LOADERS},
            },
            "sentencepiece": {
                "SentencePieceProcessor.LoadFromFile": reads(1, "arg"),
                "SentencePieceTrainer._Train": self._train_pieces,
            },
            "pyarrow.lib": {
                **dict.fromkeys(("OSFile", "memory_map"), opens(0, "path")),
                "create_memory_map": writes(0, "path"),
                "input_stream": reads(0, "source"),
                "output_stream": writes(0, "source"),
            },
            "pyarrow.ipc": {
                **{f"RecordBatch{kind}Writer.__init__": writes(1, "sink") for kind in ("File", "Stream")},
                **{f"RecordBatch{kind}Reader.__init__": reads(1, "source") for kind in ("File", "Stream")},
            },
            "pyarrow.parquet.core": {
                "ParquetWriter.__init__": writes(1, "where"),
                "ParquetFile.__init__": reads(1, "source"),
                "ParquetDataset.__init__": reads(1, "path_or_paths"),
                **dict.fromkeys(("read_metadata", "read_schema"), reads(0, "where")),
            },
            "pyarrow.orc": {"ORCWriter.__init__": writes(1, "where"), "read_table": reads(0, "source")},
            "pyarrow.dataset": {"dataset": reads(0, "source"), "write_dataset": self._write_dataset},
            "pyarrow.feather": {"write_feather": writes(1, "dest"), "read_table": reads(0, "source")},
            "pyarrow._csv": {
                **dict.fromkeys(("read_csv", "open_csv"), reads(0, "input_file")),
                "write_csv": writes(1, "output_file"),
                "CSVWriter": writes(0, "sink"),
            },
            "pyarrow._json": {"read_json": reads(0, "input_file")},
            "polars": {
                **{f"DataFrame.write_{kind}": writes(1, "file") for kind in _FORMATS},
                **{f"LazyFrame.sink_{kind}": writes(1, "path") for kind in _FORMATS},
                **{f"{verb}_{kind}": reads(0, "source") for verb in ("read", "scan") for kind in _FORMATS},
            },
            "h5py": {"File.__init__": opens(1, "name")},
            "cv2": {"imread": reads(0, "filename"), "imwrite": writes(0, "filename")},
            "soundfile": {"SoundFile.__init__": opens(1, "file")},
            "torchvision.io.image": {"read_file": reads(0, "path"), "write_file": writes(0, "filename")},
            "pyarrow.fs": {"LocalFileSystem": _file_system_in_python},
            "faiss": {
                **{f"write_{kind}": writes(1) for kind in _FAISS},
                **{f"read_{kind}": reads(0) for kind in _FAISS},
            },
            "lmdb": dict.fromkeys(("open", "Environment"), self._open_lmdb),
            "duckdb": {"connect": self._connect_duckdb},
            "onnx.checker": {"check_model": reads(0, "model")},
            "onnx.shape_inference": {"infer_shapes_path": self._infer_shapes},
            "onnxruntime.capi.onnxruntime_inference_collection": {
                "InferenceSession.__init__": reads(1, "path_or_bytes")
            },
        }

    def _readable(self, path: str) -> str:
        try:
            node = self._overlay.existing(path)
        except OSError:  # The library raises its own error, and must not find a file that was deleted.
            absolute = path if "://" in path else str(Path(path).absolute())  # It may be a pattern.
            return self._overlay.spare_path() if mode_of(absolute) else absolute
        if not node.is_real:
            return Mirror(self._overlay).show(node.path) if stat.S_ISDIR(node.mode) else node.upper
        # In the Hub's cache only the link has the file's name, and some libraries go by its ending.
        with suppress(OSError):
            if os.path.samestat(real.stat(absolute := str(Path(path).absolute())), real.stat(node.source)):
                return absolute
        return f"{AS_ON_DISK}{node.source}"

    def _writable(self, path: str, flags: int) -> str:
        if "://" in path:  # Arrow reaches object stores by itself.
            raise self._overlay.journal.refuse(f"upload to {without_secrets(path)}")
        with self._overlay.changing():
            place = self._overlay.for_writing(path, flags)
            if not mode_of(place) and self._overlay.find(place, follow=False).source:
                os.close(real.open(place, flags, 0o666))  # Or a deleted file would be back meanwhile.
            return place

    def _write_dataset(
        self, original: Wrapper, /, data: Any, base_dir: Any, *args: Any, **options: Any
    ) -> Any:
        """Arrow looks at what the folder holds, and writes beside that, or in place of it."""
        system = options.get("filesystem")
        if system is not None and getattr(system, "type_name", None) != "local":
            return original(data, base_dir, *args, **options)
        if "://" in (path := os.fsdecode(base_dir).removeprefix("file://")):
            raise self._overlay.journal.refuse(f"upload to {without_secrets(path)}")
        mirror = Mirror(self._overlay)
        place = mirror.show(str(Path(path).absolute()), whole=True)
        mirror.stand_in_for_files(place)
        try:
            return original(data, place, *args, **options)
        finally:
            mirror.adopt()

    def _open_lmdb(self, original: Wrapper, /, path: Any, *args: Any, **options: Any) -> Any:
        """Even a reader writes to the lock file."""
        name = os.fsdecode(path)
        if options.get("readonly"):
            return original(self._readable(name), *args, **options | {"lock": False})
        if not options.get("subdir", True):
            return original(self._writable(name, _UPDATE), *args, **options)
        Path(name).mkdir(exist_ok=True)
        return original(str(Path(self._writable(f"{name}/data.mdb", _UPDATE)).parent), *args, **options)

    def _connect_duckdb(
        self, original: Wrapper, /, database: Any = ":memory:", *args: Any, **options: Any
    ) -> Any:
        if (name := os.fsdecode(database)) and ":" not in name:
            if options.get("read_only") or args[:1] == (True,):
                return original(self._readable(name), *args, **options)
            if Path(f"{name}.wal").exists():  # It holds committed rows.
                self._writable(f"{name}.wal", os.O_RDWR | os.O_APPEND)
            with self._overlay.changing():  # Not `_writable`, since DuckDB refuses an empty file.
                database = self._overlay.for_writing(name, _UPDATE)
        return original(database, *args, **options)

    def _infer_shapes(
        self, original: Wrapper, /, model_path: Any, output_path: Any = "", *args: Any, **options: Any
    ) -> Any:
        target = self._writable(os.fsdecode(output_path or model_path), _UPDATE)
        return original(self._readable(os.fsdecode(model_path)), target, *args, **options)

    def _by_mode(self, path: str, rest: _Rest) -> str:
        mode = str(rest("mode") or "r")
        if mode in ("r", "rb"):
            return self._readable(path)
        return self._writable(path, _REPLACE if mode in ("w", "wb", "w+") else _UPDATE)

    def _mapped(self, path: str, rest: _Rest) -> str:
        return self._writable(path, _UPDATE) if rest("shared") else self._readable(path)

    def _library(self, path: str, _: _Rest) -> str:
        return self._readable(path) if "/" in path else path

    def _is_too_large(self, path: Any) -> bool:
        node = self._overlay.find(path)
        return node.is_real and real.stat(node.source).st_size > LARGEST_COPY

    def _map_array(self, original: Wrapper, /, *args: Any, **options: Any) -> Any:
        """The default mode allows writing, even if a script only reads. Mode "c" writes to memory."""
        given = dict(zip(("filename", "dtype", "mode", "offset", "shape", "order"), args[1:], strict=False))
        given |= options
        is_path = isinstance(given.get("filename"), (str, os.PathLike))
        if given.get("mode", "r+") == "r+" and is_path and self._is_too_large(given["filename"]):
            given["mode"] = "c"
        return original(args[0], **given)

    def _connect(self, original: Wrapper, /, database: Any, *args: Any, **options: Any) -> Any:
        connection = self._open_sqlite(original, database, *args, **options)
        if not self._is_guarded:  # Each statement that names a file passes here.
            connection.set_authorizer(self._authorize)
        return connection

    def _authorize(self, action: int, name: str | None, *_: object) -> int:
        if action != _SQLITE_ATTACH or name in ("", ":memory:") or self._overlay.is_direct(name or ""):
            return _SQLITE_OK
        self._overlay.journal.refuse_write(str(Path(name or "").absolute()))
        return _SQLITE_DENY

    def _open_sqlite(self, original: Wrapper, /, database: Any, *args: Any, **options: Any) -> Any:
        name = os.fsdecode(database)
        address = urlsplit(name if name.startswith("file:") else f"file:{quote(name)}")
        path, query = unquote(address.path), address.query
        if path in ("", ":memory:") or "mode=memory" in query:
            return original(database, *args, **options)
        if self._is_too_large(path):
            place, query = self._readable(path), "mode=ro&immutable=1"
        else:
            if self._overlay.find(path).is_real and Path(f"{path}-wal").exists():  # It holds committed rows.
                self._writable(f"{path}-wal", os.O_RDWR | os.O_APPEND)
            place = self._writable(path, _UPDATE)
        return original(f"file:{quote(place)}?{query}", *args, **options | {"uri": True})

    def _save_vocabulary(
        self, original: Wrapper, /, model: Any, folder: Any, *args: Any, **options: Any
    ) -> Any:
        real.mkdir(spare := self._overlay.spare_path())
        written = map(Path, original(model, spare, *args, **options))
        return [str(file.replace(Path(folder, file.name))) for file in written]

    def _train_pieces(self, original: Wrapper, /, arg: str | None = None, **options: Any) -> Any:
        if arg:  # The options as a command line.
            flags = (word.removeprefix("--").partition("=") for word in arg.split())
            options = {key: value for key, _, value in flags}
        if files := options.get("input"):
            files = files if isinstance(files, list) else str(files).split(",")
            options["input"] = [self._readable(str(file)) for file in files]
        if prefix := options.get("model_prefix"):
            self._writable(f"{prefix}.vocab", _REPLACE)
            options["model_prefix"] = self._writable(f"{prefix}.model", _REPLACE).removesuffix(".model")
        return original(**options)


def _file_system_in_python(original: Wrapper, /, *args: Any, **options: Any) -> Any:
    """Arrow's own functions have had their paths translated. Anyone else gets one that is redirected."""
    if next(name for name in callers() if not name.startswith("outsan.")).startswith("pyarrow."):
        return original(*args, **options)
    import fsspec

    arrow = sys.modules["pyarrow.fs"]
    return arrow.PyFileSystem(arrow.FSSpecHandler(fsspec.filesystem("file")))


_SQLITE_OK, _SQLITE_DENY, _SQLITE_ATTACH = 0, 1, 24
_FAISS = ("index", "index_binary", "VectorTransform", "ProductQuantizer")
_FORMATS = ("avro", "csv", "ipc", "ipc_stream", "json", "ndjson", "parquet")
_MODELS, _LOADERS = ("BPE", "WordPiece", "WordLevel"), ("from_file", "read_file")
# Gives the argument after the path, which has the given name if it is passed by keyword.
_Rest = Callable[[str], Any]


def _translating(position: int, name: str, translate: Callable[[str, _Rest], str]) -> Wrapper:
    """A wrapper that translates the path, or list of paths, at `position` or under `name`."""

    def wrapper(original: Wrapper, /, *args: Any, **options: Any) -> Any:
        def rest(key: str) -> Any:
            return args[position + 1] if len(args) > position + 1 else options.get(key)

        def convert(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(convert, value))
            if not isinstance(value, (str, os.PathLike)):
                return value
            path = os.path.expanduser(os.fsdecode(value).removeprefix("file://"))  # noqa: PTH111
            translated = translate(path, rest)
            return Path(translated) if isinstance(value, Path) else translated

        if len(args) > position:
            args = (*args[:position], convert(args[position]), *args[position + 1 :])
        return original(*args, **{key: convert(v) if key == name else v for key, v in options.items()})

    return wrapper
