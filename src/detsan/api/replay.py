"""Running a saved error again."""

from pathlib import Path
from typing import TYPE_CHECKING

from detsan.api.extras import require_train_extra

if TYPE_CHECKING:
    from detsan.sanitizer.bundles.replay import Replay


def replay(bundle: str | Path) -> "Replay":
    """Read a bundle, and reproduce its finding on the CPU. No pickle is executed.

    The result has the `finding`, whether it was `reproduced`, the `batch`, and the `inputs` of
    the operator or the model.
    """
    require_train_extra("detsan replay", ("torch",))
    from detsan.sanitizer.bundles.replay import replay_bundle

    return replay_bundle(Path(bundle))
