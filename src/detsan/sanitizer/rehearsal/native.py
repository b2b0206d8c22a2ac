"""Redirects the paths that reach native code and the import system, which miss the overlay."""

import os
import sys
from contextlib import suppress
from functools import partial, reduce
from importlib import _bootstrap_external as file_imports
from importlib.machinery import SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any, Literal
from urllib.parse import quote, unquote, urlsplit

from detsan.sanitizer.rehearsal.layers import Layers, exists, real_os
from detsan.sanitizer.runtime.imports import when_imported
from detsan.sanitizer.runtime.patches import Function, Patches

Access = Literal["read", "write", "update"]

# By module: the functions, the position of the path (counting `self`), and what they do with it.
_NATIVE: dict[str, list[tuple[str, int, Access]]] = {
    "torch": [
        ("save _C.PyTorchFileWriter.__init__", 1, "write"),  # also torch.export and torch.package
        ("_C.ScriptModule.save _C.ScriptModule._save_for_mobile", 1, "write"),
        ("_C.ScriptFunction.save _C._save_jit_module", 1, "write"),
        ("_C.Graph._export_onnx", 10, "write"),  # the weights of a model over 2 GB
        ("load jit.load _C._load_for_lite_interpreter", 0, "read"),
        ("_C.PyTorchFileReader.__init__", 1, "read"),
    ],
    "torchvision.io.image": [("write_file", 0, "write"), ("read_file", 0, "read")],
    "safetensors": [("serialize_file", 1, "write"), ("safe_open", 0, "read")],
    "onnx": [
        ("checker.C.check_model_path shape_inference.C.infer_shapes_path", 0, "read"),
        ("shape_inference.C.infer_shapes_path", 1, "write"),
    ],
    "pyarrow": [("memory_map", 0, "read")],  # the cache of Hugging Face's datasets
    "ntpath": [("exists lexists isdir isfile islink", 0, "read")],  # `os.path` on Windows
    "onnxruntime": [("InferenceSession.__init__", 1, "read")],
    "cv2": [
        ("imwrite imwritemulti imwriteanimation imwriteWithMetadata writeOpticalFlow", 0, "write"),
        ("imread imreadmulti imreadanimation imreadWithMetadata readOpticalFlow", 0, "read"),
        ("imcount dnn.readNet dnn.readNetFromONNX", 0, "read"),
        ("VideoWriter.__init__ VideoWriter.open", 1, "write"),
        ("VideoCapture.__init__ VideoCapture.open", 1, "read"),
        ("FileStorage.__init__ FileStorage.open", 1, "update"),
    ],
}
_KEYWORDS = ("f", "filename", "path", "path_or_bytes", "onnxFile")
# Importing torch makes thousands of calls, which should not wait for the overlay.
_INSTALLED = tuple(os.path.join(prefix, "lib", "") for prefix in (sys.prefix, sys.base_prefix))


def redirect_native_code(layers: Layers, patches: Patches) -> None:
    redirects: dict[Access, Function] = {
        "read": layers.to_read,
        "write": layers.to_write,
        "update": partial(layers.to_write, keep=True),
    }

    def install(name: str, module: ModuleType) -> None:
        for functions, position, access in _NATIVE[name]:
            for function in functions.split():
                *owners, attribute = function.split(".")
                # This version may lack the function, or its class may not be changeable.
                with suppress(AttributeError, TypeError):
                    wrapper = partial(_redirected, redirects[access], position)
                    patches.wrap(reduce(getattr, owners, module), attribute, wrapper)

    def install_external_data(onnx: ModuleType) -> None:
        with suppress(AttributeError):  # older versions open these files in Python
            patches.wrap(onnx.checker.C, "_open_external_data", partial(_external_data, layers))

    def install_sqlite(sqlite: ModuleType) -> None:
        for owner in sqlite, sqlite.dbapi2:  # SQLAlchemy uses the second
            patches.wrap(owner, "connect", partial(_sqlite, layers))

    def install_hdf5(h5py: ModuleType) -> None:
        patches.wrap(h5py.File, "__init__", partial(_hdf5, layers))

    for name in _NATIVE:
        when_imported(name, partial(install, name))
    when_imported("onnx", install_external_data)
    when_imported("sqlite3", install_sqlite)
    when_imported("h5py", install_hdf5)
    # Without it, `shutil` copies in Python on Windows too.
    when_imported("_winapi", lambda winapi: vars(winapi).pop("CopyFile2", None))


def _external_data(layers: Layers, original: Function) -> Function:
    """Redirect the file of a model's weights, which ONNX opens by its folder and its name."""

    def call(folder: str, name: str, tensor_name: str, read_only: bool) -> Any:
        path = os.path.join(folder, name)
        moved = layers.to_read(path) if read_only else layers.to_write(path, keep=True)
        if moved != path:
            folder, name = os.path.split(moved)
        return original(folder, name, tensor_name, read_only)

    return call


def _sqlite(layers: Layers, original: Function) -> Function:
    def connect(database: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(database)
        uri = urlsplit(name) if name.startswith("file:") else None
        path = unquote(uri.path) if uri else name
        if path in ("", ":memory:") or (uri and "mode=memory" in uri.query):
            return original(database, *args, **kwargs)
        real = layers.real(path, follow=True)
        if uri and "mode=ro" in uri.query:
            path = layers.to_read(path)
        elif real:
            with suppress(OSError):  # no such folder, which SQLite reports in its own way
                if not exists(layers.upper(real)):
                    for log in f"{real}-wal", f"{real}-journal":  # they hold the latest changes
                        layers.to_write(log, keep=True)
                path = layers.to_write(real, keep=True)
        return original(f"file:{quote(path)}?{uri.query}" if uri else path, *args, **kwargs)

    return connect


def _hdf5(layers: Layers, original: Function) -> Function:
    def open_file(file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        with suppress(OSError):
            name = layers.to_read(name) if mode == "r" else layers.to_write(name, keep=mode != "w")
        original(file, name, mode, *args, **kwargs)

    return open_file


def _redirected(redirect: Function, position: int, original: Function) -> Function:
    def move(path: Any) -> Any:
        if isinstance(path, bytes):  # the content of a model, and not its name
            return path
        try:
            return redirect(path)
        except (OSError, ValueError):  # no such folder: each library has its own way to say so
            return path

    def call(*args: Any, **kwargs: Any) -> Any:
        moved = [move(arg) if n == position else arg for n, arg in enumerate(args)]
        return original(*moved, **{k: move(v) if k in _KEYWORDS else v for k, v in kwargs.items()})

    return call


def redirect_imports(layers: Layers, patches: Patches) -> None:
    """Let the script import modules that it has written, as `torch.hub.load` does.

    The import system has its own `os`, which the overlay's functions do not replace.
    """

    def overlaid(name: str) -> Function:
        return lambda path: getattr(real_os if path.startswith(_INSTALLED) else os, name)(path)

    def reading(get_data: Function) -> Function:
        return lambda loader, path: get_data(
            loader, path if str(path).startswith(_INSTALLED) else layers.to_read(path)
        )

    functions = vars(vars(file_imports)["_os"]) | {n: overlaid(n) for n in ("stat", "listdir")}
    patches.set(file_imports, "_os", SimpleNamespace(**functions))
    patches.wrap(SourceFileLoader, "get_data", reading)
