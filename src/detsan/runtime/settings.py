"""How a run is watched."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal, get_args

from detsan.findings import Policy
from detsan.findings.wording import require_choice

OnError = Literal["stop", "report", "pdb"]
Checks = Literal["auto", "eager", "deferred"]


@dataclass(frozen=True)
class Settings:
    policy: Policy = field(default_factory=Policy)
    on_error: OnError = "stop"
    checks: Checks = "auto"  # eager on a CPU, deferred on an accelerator
    bundles: bool = True
    check_annotations: bool = True  # the launcher checks the annotation files that the script opens
    scratch: str | None = None  # set in a rehearsal: the folder that takes the script's writes

    def __post_init__(self) -> None:
        require_choice("on-error", self.on_error, get_args(OnError))
        require_choice("checks", self.checks, get_args(Checks))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Settings":
        values = json.loads(text)
        return cls(**values | {"policy": Policy(**values["policy"])})
