"""A run's curves, in metrics.csv and for TensorBoard."""

import csv
import io
from collections.abc import Mapping
from contextlib import suppress

from torch.utils.tensorboard import SummaryWriter

from detsan.files import write_atomically
from detsan.training.run_folder import RunFolder


class History:
    def __init__(self, folder: RunFolder, step: int) -> None:
        """Rows after `step` are dropped: a resumed run is about to take those steps again."""
        self._path = folder.history
        self._rows: list[dict[str, object]] = []
        with suppress(OSError), self._path.open(newline="") as file:
            self._rows = [dict(row) for row in csv.DictReader(file) if int(row["step"]) <= step]
        self._board = SummaryWriter(folder.tensorboard, purge_step=step + 1 if step else None)

    def add(self, step: int, epoch: int, values: Mapping[str, float]) -> None:
        self._rows.append({"step": step, "epoch": epoch, **values})
        for name, value in values.items():
            self._board.add_scalar(name, value, step)

    def write(self) -> None:
        text = io.StringIO()
        columns = dict.fromkeys(["step", "epoch", *(name for row in self._rows for name in row)])
        writer = csv.DictWriter(text, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self._rows)
        write_atomically(self._path, text.getvalue())
        self._board.flush()

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self.write()
        self._board.close()
