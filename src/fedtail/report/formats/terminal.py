"""Tables and the progress bar, in the terminal."""

import time
from types import TracebackType
from typing import Self

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.text import Text

from fedtail.events import Event, Notice, NoticeKind, Planned, Reached, Working
from fedtail.report.tables.table import Table, count, duration

#: Without a terminal to draw a bar on, progress is a line this often.
_LINE_SECONDS = 30


def plain(text: str, style: str = "") -> Text:
    """Text that is shown as it is: no markup, and no control codes for the terminal."""
    return Text("".join(c if c.isprintable() or c == "\n" else "?" for c in text), style)


def show(console: Console, table: Table) -> None:
    """Print a table. A narrow terminal wraps the names, and never cuts a figure short."""
    drawn = rich.table.Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    needed = 0
    for index, column in enumerate(zip(table.header, *table.rows, strict=True)):
        name, width = index < table.names, max(map(cell_len, column))
        needed += 2 + (min(width, 16) if name and console.is_terminal else width)
        justify = "left" if name else "right"
        drawn.add_column(plain(column[0]), justify=justify, no_wrap=not name, overflow="fold")  # type: ignore[arg-type]
    for row in table.rows:
        drawn.add_row(*map(plain, row))
    console.print(plain(table.title, "bold"), soft_wrap=True)
    usual, console.width = console.width, max(console.width, needed)
    console.print(drawn)
    console.width = usual
    for note in table.notes:
        console.print(plain(note, "dim"), soft_wrap=True)
    console.print()


class ProgressBar:
    """A monitor that writes to standard error. Each notice is shown once."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[unit]} {task.completed:,.0f} of {task.total:,.0f}"),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=600,
            redirect_stdout=False,
        )
        self._task: TaskID | None = None
        self._seen: set[str] = set()
        self._reached: dict[str, int] = {}
        self._last_line = time.monotonic()
        self._live = self._console.is_terminal and not self._console.is_jupyter

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        if self._live:
            self._bar.stop()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            if event.text not in self._seen:
                self._seen.add(event.text)
                style = "" if event.kind is NoticeKind.ROUTINE else "yellow"
                self._console.print(plain(event.text, style), soft_wrap=True)
        elif isinstance(event, Working):
            if self._task is None or self._bar.tasks[0].description != event.title:
                self._begin(event.title, event.total, "sample")
            self._bar.update(self._bar.task_ids[0], completed=event.done)
            self._draw()
        elif isinstance(event, Planned):
            self._begin(
                "Training" if event.runs == 1 else count(event.runs, "run"), event.rounds, "round"
            )
        elif isinstance(event, Reached) and self._task is not None:
            gained = event.round - self._reached.get(event.run, 0)
            self._reached[event.run] = event.round
            if event.resumed:
                # Rounds from before say nothing about the present speed.
                self._bar.reset(self._task, completed=sum(self._reached.values()))
                self(Notice(f"Resuming {event.run} after round {event.round}."))
            else:
                self._bar.advance(self._task, gained)
            self._draw()

    def _begin(self, title: str, total: int, unit: str) -> None:
        if self._task is not None:
            self._bar.remove_task(self._task)
        self._task = self._bar.add_task(title, total=total, unit=unit)

    def _draw(self) -> None:
        task = self._bar.tasks[0]
        if self._live:
            self._bar.start()
        elif time.monotonic() - self._last_line > _LINE_SECONDS and task.time_remaining:
            self._last_line = time.monotonic()
            done = f"{task.fields['unit']} {task.completed:,.0f} of {task.total or 0:,.0f}"
            self._console.print(f"{task.description}: {done}, {duration(task.time_remaining)} left")
