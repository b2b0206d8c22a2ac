"""The result of testing one stage of a pipeline against an answer that we compute ourselves."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from detsan.findings.finding import Finding

Status = Literal["failed", "ok", "not made"]

DATA, LEARNING, METRIC = "data", "learning", "metric"

_PRECEDENCE: list[Status] = ["failed", "ok", "not made"]
_IF_MISSING = {
    DATA: "no DataLoader served enough samples from image files",
    LEARNING: "it needs a rehearsal: `detsan run --rehearse`",
    METRIC: "no validation was seen",
}


@dataclass(frozen=True)
class Proof:
    stage: str
    status: Status
    text: str  # its figure, what is wrong, or why it could not be made

    def __str__(self) -> str:
        return f"{self.stage:8}  {self.status.replace('failed', 'FAILED'):8}  {self.text}"


_Result = TypeVar("_Result", bound="ProofResult")


@dataclass(frozen=True)
class ProofResult:
    proof: Proof
    findings: list[Finding] = field(default_factory=list)
    pictures: list[str] = field(default_factory=list)  # data URLs

    def nearby(self: _Result) -> _Result:
        """The same result, with relative paths for the files under the working folder."""
        findings = [replace(f, location=f.location and f.location.nearby()) for f in self.findings]
        return replace(self, findings=findings)


def one_per_stage(proofs: Iterable[Proof]) -> list[Proof]:
    """Return the result of each stage, from all that a run's processes have given."""
    known = [*proofs, *(Proof(stage, "not made", why) for stage, why in _IF_MISSING.items())]
    known.sort(key=lambda proof: _PRECEDENCE.index(proof.status))
    return [next(proof for proof in known if proof.stage == stage) for stage in _IF_MISSING]
