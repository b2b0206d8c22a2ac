"""The user's training options, from flags or a file. For None, detsan chooses the value."""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml

from detsan.datasets import Format, MaskReading
from detsan.datasets.pixels import parse_channels
from detsan.datasets.text import read_text
from detsan.errors import DetsanError
from detsan.findings.wording import suggestion

Precision = Literal["fp32", "bf16", "fp16"]
_Count = Annotated[int, msgspec.Meta(ge=1)]
_CountOrZero = Annotated[int, msgspec.Meta(ge=0)]
_MIN_SIDE_PX = 32
_Side = Annotated[int, msgspec.Meta(ge=_MIN_SIDE_PX, le=16384)]
_Amount = Annotated[float, msgspec.Meta(gt=0, le=1e9)]

_DURATION = re.compile(r"(?:([\d.]+)d)?(?:([\d.]+)h)?(?:([\d.]+)m)?(?:([\d.]+)s)?")


class Options(msgspec.Struct, frozen=True, omit_defaults=True):
    model: str | None = None
    preset: Literal["small", "full"] | None = None
    backbone: str | None = None
    backbone_weights: str | None = None
    weights: str | None = None
    cfg: str | None = None
    ignore_masks: str | None = None
    format: Format | None = None
    masks: MaskReading | None = None
    channels: tuple[int, ...] | None = None
    image_size: _Side | None = None
    tile: _CountOrZero | None = None
    epochs: _Count | None = None
    batch_size: _Count | None = None
    accumulate: _Count | None = None
    learning_rate: _Amount | None = None
    warmup_steps: _CountOrZero | None = None
    clip: _Amount | None = None
    precision: Precision | None = None
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] | None = None
    # The options below do not affect what a step computes, so a resumed run may change them.
    strict: bool | None = None
    devices: _Count | None = None
    nodes: _Count | None = None
    workers: _CountOrZero | None = None
    validation_batch_size: _Count | None = None
    patience: _Count | None = None
    time_limit: str | None = None
    retries: _CountOrZero | None = None
    max_faults: _CountOrZero | None = None
    save_every: _Count | None = None

    def given(self) -> dict[str, Any]:
        values: dict[str, Any] = msgspec.to_builtins(self)
        return values

    def resuming(self, earlier: "Options") -> "Options":
        """Merge these options into the earlier run's. Refuse one that would change the steps."""
        fields = self.__struct_fields__
        for name in fields[: fields.index("strict")]:
            now, before = getattr(self, name), getattr(earlier, name)
            if now not in (None, before):
                was = "without it" if before is None else f"with {before}"
                raise DetsanError(f"cannot resume with {_flag(name)} {now}: the run started {was}")
        return Options(**earlier.given() | self.given())

    @property
    def time_limit_seconds(self) -> float | None:
        if self.time_limit is None:
            return None
        try:
            parts = _DURATION.fullmatch(self.time_limit).groups("0")  # type: ignore[union-attr]
            return sum(float(p) * unit for p, unit in zip(parts, (86400, 3600, 60, 1), strict=True))
        except (AttributeError, ValueError):
            message = f"--time-limit must be like 90m, 4h or 1d12h, not {self.time_limit!r}"
            raise DetsanError(message) from None


def choose_options(flags: dict[str, Any], config: str | Path | None) -> Options:
    """Combine the flags with a config file. Flags take priority."""
    values = _read(Path(config)) if config else {}
    values |= {k: str(v) if isinstance(v, Path) else v for k, v in flags.items() if v is not None}
    values["channels"] = parse_channels(values.get("channels"))
    try:
        options = msgspec.convert(values, Options, strict=False)
    except msgspec.ValidationError as error:
        expected, _, name = str(error).replace("`", "").rpartition(" - at $.")
        raise DetsanError(
            f"{_flag(name)} cannot be {values[name]!r}: {expected.lower()}"
        ) from error
    if options.tile and options.tile < _MIN_SIDE_PX:
        raise DetsanError(
            f"--tile is the side of a tile in pixels, so it cannot be {options.tile}: "
            f"pass at least {_MIN_SIDE_PX}, or 0 for whole images"
        )
    _ = options.time_limit_seconds  # refuses a malformed --time-limit
    return options


def require_score(min_score: float | None) -> None:
    if min_score is not None and not 0 <= min_score <= 1:
        raise DetsanError(f"the minimum score must be from 0 to 1, not {min_score}")


def _read(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    parsers: dict[str, Callable[[str], Any]] = {".toml": tomllib.loads, ".json": json.loads}
    text = read_text(path)
    try:
        values = parsers.get(path.suffix.lower(), yaml.safe_load)(text)
    except (ValueError, yaml.YAMLError) as error:
        raise DetsanError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict):
        raise DetsanError(f"{path} must map option names to values, such as: epochs = 12")
    if "detector" in values and "options" in values:  # the settings.json of an earlier run
        values = values["options"]
    named = {str(key).replace("-", "_"): value for key, value in values.items()}
    if unknown := next((key for key in named if key not in Options.__struct_fields__), None):
        hint = suggestion(unknown, Options.__struct_fields__)
        raise DetsanError(f"{path}: there is no option {unknown!r}.{hint}")
    return named


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
