"""How far a run has come. With the weights and the optimizer, this is all that resuming needs."""

import msgspec


class RunState(msgspec.Struct):
    epoch: int = 0  # the one that the next batch is in
    batch: int = 0  # that epoch's batches that are done, on each rank
    step: int = 0  # optimizer steps, skipped ones included
    awaits_validation: bool = False
    best: dict[str, float] = {}  # the scores of best.ckpt, and its epoch
    validations_since_best: int = 0
    samples: int = 0
    set_aside: int = 0
    skipped: int = 0
    usual_loss: float | None = None
    retries: int = 0
    rate_share: float = 1.0  # lowered at each retry

    @property
    def current_epoch(self) -> int:
        """An epoch lasts until the end of its validation."""
        return self.epoch - (self.batch == 0 and self.awaits_validation)
