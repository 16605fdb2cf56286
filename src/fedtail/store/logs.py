"""`metrics.csv` and `clients.csv`, which grow as a run goes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedtail import files
from fedtail.errors import FedtailError
from fedtail.rounds.loop import RoundRecord
from fedtail.scoring.scores import HEADLINE, PERSONALISED, RunScores
from fedtail.spreadsheet import read_csv, to_csv
from fedtail.store.run_folder import CLIENTS, METRICS
from fedtail.sums.journal import Journal


class Logs:
    """A checkpoint records each file's length, and a resumed run cuts it back to that."""

    def __init__(
        self,
        folder: Path,
        classes: Sequence[str],
        of_parts: Sequence[str],
        lengths: Mapping[str, int],
    ) -> None:
        """`of_parts` are the columns of `clients.csv` that the method's parts fill."""
        self._folder = folder
        self._columns = list(dict.fromkeys(["effect", "exact_effect", "shapley", *of_parts]))
        personal = [f"personalised_{name}" for name in PERSONALISED]
        recalls = [f"recall_{name}" for name in classes]
        self._headers = {
            METRICS: ["round", "split", *HEADLINE, *personal, "bytes_up", "bytes_down", *recalls],
            CLIENTS: ["round", "client", "weight", "dropped", "invalid", *self._columns],
        }
        for name, header in self._headers.items():
            path = folder / name
            length = lengths.get(name, 0)
            if length and (not path.is_file() or path.stat().st_size < length):
                raise FedtailError(
                    f"{path} is missing rows that the checkpoint counts on. Restore it, or delete "
                    "the checkpoint folder to start the run again."
                )
            with files.appending(path) as stream:
                stream.truncate(length)
            if not length:
                self._append(name, [header])

    def add_round(self, number: int, record: RoundRecord) -> None:
        """Log a row for each of a round's participants."""
        columns = [record.columns.get(column, {}) for column in self._columns]
        rows = []
        for name, weight in sorted(record.weights.items()):
            flags = [int(name in record.dropped), int(name in record.invalid)]
            rows.append([number, name, weight, *flags, *(column.get(name) for column in columns)])
        self._append(CLIENTS, rows)

    def add_scores(
        self, number: int, split: str, scores: RunScores, journal: Journal
    ) -> dict[str, Any]:
        """Log a round's scores on one split, and return the row by column."""
        row = [number, split, *(scores[name] for name in HEADLINE)]
        row += [*(scores["personalised"][name] for name in PERSONALISED)]
        row += [journal.bytes_up, journal.bytes_down]
        row += [figures["recall"] for figures in scores["per_class"].values()]
        self._append(METRICS, [row])
        return dict(zip(self._headers[METRICS], row, strict=True))

    def summed_weights(self, after: int) -> dict[str, float]:
        """Return each client's summed share of the average, over the rounds after this one."""
        weights: dict[str, float] = {}
        for row in read_csv(self._folder / CLIENTS):
            if int(row["round"]) > after:
                weights[row["client"]] = weights.get(row["client"], 0.0) + float(row["weight"])
        return weights

    def sync(self) -> dict[str, int]:
        """Force the rows to disk, and return each file's length."""
        lengths = {}
        for name in (METRICS, CLIENTS):
            with files.appending(self._folder / name) as stream:
                os.fsync(stream.fileno())
                lengths[name] = stream.tell()
        return lengths

    def _append(self, name: str, rows: Iterable[Sequence[object]]) -> None:
        with files.appending(self._folder / name) as stream:
            stream.write(to_csv(rows).encode())
