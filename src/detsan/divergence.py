"""When a loss has diverged: one definition for the sanitizer, the trainer and the log reader."""

import math
from collections import deque

_RISING = 3.0  # times the usual loss. It supports a guess, and proves nothing
_SPIKE = 10.0  # such a loss is left out of the usual loss
EXPLODED = 100.0
_DIVERGED_STEPS = 6  # one huge loss may be a hard batch; this many in a row are not
_RECENT_STEPS = 8
_BURST_STEPS = 3  # exploded losses among the recent ones
_ENORMOUS = 1e4  # two such losses in a row are a burst too
_SMOOTHING = 0.02
_MIN_USUAL = 1.0  # a loss near 0 may grow a hundredfold and still be small


class LossTrend:
    """Compares each loss with the usual loss, which is a running mean that leaves out spikes."""

    def __init__(self, usual: float | None = None) -> None:
        self.usual = usual
        self.is_rising = False
        self.exploded_steps = 0  # in a row, up to the latest
        self._growth = 1.0
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)  # their growths

    def add(self, loss: float) -> None:
        """Count one step. A loss that is not finite counts as exploded."""
        if not math.isfinite(loss):
            self._growth, self.is_rising = math.inf, True
        elif self.usual is None:
            self._growth, self.is_rising, self.usual = 1.0, False, loss
        else:
            self._growth = abs(loss) / max(abs(self.usual), _MIN_USUAL)
            self.is_rising = loss > _RISING * abs(self.usual)
            if not self.is_spike:
                self.usual += _SMOOTHING * (loss - self.usual)
        self.exploded_steps = self.exploded_steps + 1 if self.has_exploded else 0
        self._recent.append(self._growth)

    @property
    def is_spike(self) -> bool:
        return self._growth >= _SPIKE

    @property
    def has_exploded(self) -> bool:
        return self._growth > EXPLODED

    @property
    def has_diverged(self) -> bool:
        return self.exploded_steps >= _DIVERGED_STEPS

    @property
    def is_unstable(self) -> bool:
        """Whether the loss explodes again and again. Unlike a diverged one, it may come back.

        It often does so under Adam, once the huge steps have killed most of the units.
        """
        recent = list(self._recent)
        is_enormous = len(recent) > 1 and min(recent[-2:]) > _ENORMOUS
        return is_enormous or sum(growth > EXPLODED for growth in recent) >= _BURST_STEPS
