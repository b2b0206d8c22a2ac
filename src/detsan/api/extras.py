"""Checking for optional packages, with an error that says what to install."""

from importlib.util import find_spec

from detsan.errors import MissingExtraError

_TRAIN_EXTRA = ("torch", "torchvision", "lightning", "timm", "tensorboard")


def require_train_extra(feature: str, packages: tuple[str, ...] = _TRAIN_EXTRA) -> None:
    _require("train", feature, packages)


def require_export_extra(feature: str) -> None:
    _require("export", feature, ("onnx", "onnxruntime"))


def _require(extra: str, feature: str, packages: tuple[str, ...]) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise MissingExtraError(
            f"{feature} needs {', '.join(missing)}: install the {extra} extra, "
            f"with `pip install '.[{extra}]'` in detsan's folder"
        )
