"""The log of a run: `metrics.jsonl`, and the same values as TensorBoard events."""

import json
from pathlib import Path

from tensorboardX import SummaryWriter

from uda_jax._files import atomically


class Journal:
    def __init__(self, folder: Path, step: int) -> None:
        """Opens the log at `step`. Lines beyond it are dropped, since those steps will be run again."""
        self._path = folder / "metrics.jsonl"
        # What follows the last newline is a line that a kill cut short.
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        self.records: list[dict[str, float]] = [record for record in map(json.loads, lines) if record["step"] <= step]
        with atomically(self._path) as scratch:
            scratch.write_text("".join(json.dumps(record) + "\n" for record in self.records))
        self._events = SummaryWriter(str(folder), purge_step=step + 1)

    def write(self, step: int, values: dict[str, float]) -> None:
        self.records.append({"step": step, **values})
        with self._path.open("a") as file:
            file.write(json.dumps(self.records[-1]) + "\n")
        for name, value in values.items():
            self._events.add_scalar(name, value, step)
        self._events.flush()

    def close(self) -> None:
        self._events.close()
