"""The checks, each in one file or folder."""

from detsan.sanitizer.checks.exceptions.check import ExceptionCheck
from detsan.sanitizer.checks.gradients import GradientClearingCheck
from detsan.sanitizer.checks.losses.broadcast import BroadcastCheck
from detsan.sanitizer.checks.losses.clamp import LossClampCheck
from detsan.sanitizer.checks.losses.terms import LossTermCheck
from detsan.sanitizer.checks.nonfinite.check import NonFiniteCheck
from detsan.sanitizer.checks.operators.check import OperatorCheck
from detsan.sanitizer.checks.ranks.check import RankCheck
from detsan.sanitizer.checks.ranks.unused import UnusedParameterCheck
from detsan.sanitizer.checks.setup import SetupCheck
from detsan.sanitizer.checks.stalls.check import StallCheck
from detsan.sanitizer.checks.targets.check import TargetCheck
from detsan.sanitizer.checks.targets.indices import IndexCauseCheck
from detsan.sanitizer.checks.targets.torchvision import TorchvisionCheck

# Each hook is called in this order, so a check of causes comes before a check of their symptoms.
CHECKS = (
    OperatorCheck,
    SetupCheck,
    BroadcastCheck,
    LossClampCheck,
    LossTermCheck,
    NonFiniteCheck,
    TorchvisionCheck,
    TargetCheck,
    IndexCauseCheck,
    GradientClearingCheck,
    UnusedParameterCheck,
    ExceptionCheck,
    RankCheck,
    StallCheck,
)
