"""How a run is watched."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal, get_args

from detsan.errors import DetsanError
from detsan.findings import Policy

OnError = Literal["stop", "report", "pdb"]
Checks = Literal["auto", "eager", "deferred"]


@dataclass(frozen=True)
class Settings:
    policy: Policy = field(default_factory=Policy)
    on_error: OnError = "stop"
    checks: Checks = "auto"  # eager on a CPU, deferred on an accelerator
    bundles: bool = True
    scratch: str | None = None  # set in a rehearsal: the folder that takes the script's writes

    def __post_init__(self) -> None:
        for name, value, kind in (
            ("on-error", self.on_error, OnError),
            ("checks", self.checks, Checks),
        ):
            if value not in get_args(kind):
                raise DetsanError(f"{name} must be {' or '.join(get_args(kind))}, not {value!r}")

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Settings":
        values = json.loads(text)
        return cls(**values | {"policy": Policy(**values["policy"])})
