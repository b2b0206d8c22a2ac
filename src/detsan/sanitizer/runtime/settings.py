"""How a run is watched."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal, get_args

from detsan.errors import DetsanError
from detsan.findings import Policy
from detsan.findings.rules.proofs import IDEAL_OUTPUTS, TRACE
from detsan.findings.wording import require_choice

OnError = Literal["stop", "report", "pdb"]
CheckMode = Literal["auto", "eager", "deferred"]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]  # as in `targets`, which would import NumPy
BoxUnits = Literal["pixels", "relative"]


@dataclass(frozen=True)
class Settings:
    policy: Policy = field(default_factory=Policy)
    on_error: OnError = "stop"
    checks: CheckMode = "auto"  # eager on a CPU, deferred on an accelerator
    bundles: bool = True
    check_annotations: bool = True  # the launcher checks the annotation files that the script opens
    # What `[tool.detsan]` states about the targets of a model that detsan does not know.
    box_format: BoxFormat | None = None
    box_units: BoxUnits | None = None
    num_classes: int | None = None
    previews: bool = False  # save the first batches, for the page of `--html`
    is_interactive: bool = False  # in a notebook, where more may follow the end of a cell
    scratch: str | None = None  # set in a rehearsal: the folder that takes the script's writes
    is_trial: bool = False  # the second start of a rehearsal, with ideal outputs
    sandbox: bool = True  # in a rehearsal, the kernel must protect the real files

    def __post_init__(self) -> None:
        require_choice("on-error", self.on_error, get_args(OnError))
        require_choice("checks", self.checks, get_args(CheckMode))
        if self.box_format is not None:
            require_choice("box-format", self.box_format, get_args(BoxFormat))
        if self.box_units is not None:
            require_choice("box-units", self.box_units, get_args(BoxUnits))
        if self.num_classes is not None and self.num_classes < 1:
            raise DetsanError(f"num-classes must be 1 or more, not {self.num_classes}")

    @property
    def traces(self) -> bool:
        """Whether the run traces samples, which is only worth its cost for the trace's rules."""
        return self.check_annotations and any(self.policy.wants(rule.name) for rule in TRACE)

    @property
    def tries_ideal_outputs(self) -> bool:
        return any(self.policy.wants(rule.name) for rule in IDEAL_OUTPUTS)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Settings":
        values = json.loads(text)
        return cls(**values | {"policy": Policy(**values["policy"])})
