"""The progress of a run. Resuming needs only this, the weights and the optimizer."""

import msgspec


class RunState(msgspec.Struct):
    """Stored as "progress" in last.ckpt, so the field names must not change."""

    epoch: int = 0  # the epoch of the next batch
    batch: int = 0  # finished batches of that epoch, per rank
    step: int = 0  # optimizer steps, skipped ones included
    awaits_validation: bool = False
    best: dict[str, float] = {}  # the scores of best.ckpt, and its epoch
    min_scores: list[float] | None = None  # by label, from the latest validation
    validations_since_best: int = 0
    samples: int = 0
    set_aside: int = 0  # skipped samples
    skipped: int = 0  # skipped steps
    usual_loss: float | None = None
    retries: int = 0
    rate_share: float = 1.0  # multiplies the learning rate; lowered at each retry

    @property
    def current_epoch(self) -> int:
        """The epoch to report. An epoch lasts until its validation ends."""
        return self.epoch - (self.batch == 0 and self.awaits_validation)
