"""Saying what to install, instead of failing on an import."""

from importlib.util import find_spec

from detsan.errors import MissingExtraError

_TRAIN_EXTRA = ("torch", "torchvision", "lightning", "timm", "tensorboard")


def require_train_extra(feature: str, packages: tuple[str, ...] = _TRAIN_EXTRA) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise MissingExtraError(
            f"{feature} needs {', '.join(missing)}: install the train extra, "
            "with `pip install '.[train]'` in detsan's folder"
        )
