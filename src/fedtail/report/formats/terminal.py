"""Tables and the progress bar, in the terminal."""

import time
from types import TracebackType
from typing import Literal, Self

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.text import Text

from fedtail.events import (
    Connected,
    Event,
    Exchanged,
    Notice,
    NoticeKind,
    Planned,
    Reached,
    Working,
)
from fedtail.report.formats.plain_text import plain
from fedtail.report.tables.table import Table, count, duration

#: Without a terminal to draw a bar on, progress is a line this often.
_LINE_SECONDS = 30
#: A narrow terminal may wrap a column of names to this width.
_WRAPPED_WIDTH = 16


def show(console: Console, table: Table) -> None:
    """Print a table. A narrow terminal wraps the names, and never cuts a figure short."""
    drawn = rich.table.Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    needed_width = 0
    for index, column in enumerate(zip(table.header, *table.rows, strict=True)):
        holds_names = index < table.names
        width = max(map(cell_len, column))
        if holds_names and console.is_terminal:
            width = min(width, _WRAPPED_WIDTH)
        needed_width += 2 + width
        justify: Literal["left", "right"] = "left" if holds_names else "right"
        title = plain(column[0])
        drawn.add_column(title, justify=justify, no_wrap=not holds_names, overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(plain, row))

    console.print(plain(table.title, "bold"), soft_wrap=True)
    usual_width = console.width
    console.width = max(usual_width, needed_width)
    console.print(drawn)
    console.width = usual_width
    for note in table.notes:
        console.print(plain(note, "dim"), soft_wrap=True)
    console.print()


def notice_text(notice: Notice) -> Text:
    """Return a notice in yellow, unless it is routine."""
    if notice.kind is NoticeKind.ROUTINE:
        return plain(notice.in_full)
    return plain(notice.in_full, "yellow")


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
            TextColumn("{task.fields[detail]}"),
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
        """Show an event. Scores and failures are for others to report, and are passed over."""
        if isinstance(event, Notice):
            self._show_once(event)
        elif isinstance(event, Connected):
            self._console.print(plain(event.text), soft_wrap=True)
        elif isinstance(event, Working):
            self._show_work(event)
        elif isinstance(event, Planned):
            title = "Training" if event.runs == 1 else count(event.runs, "run")
            self._begin(title, event.rounds, "round")
        elif isinstance(event, Reached):
            self._show_round(event)
        elif isinstance(event, Exchanged):
            self._show_exchange(event)

    def _show_once(self, notice: Notice) -> None:
        if notice.in_full not in self._seen:
            self._seen |= {notice.in_full, notice.text}
            self._console.print(notice_text(notice), soft_wrap=True)

    def _show_work(self, work: Working) -> None:
        """Move the bar of some work before training, and begin one if that work is new."""
        if self._task is None or self._bar.tasks[0].description != work.title:
            self._begin(work.title, work.total, work.unit)
        self._bar.update(self._bar.task_ids[0], completed=work.done, total=work.total)
        self._draw()

    def _show_round(self, reached: Reached) -> None:
        """Move the bar on by the rounds that a run has gained."""
        if self._task is None:
            return
        gained = reached.round - self._reached.get(reached.run, 0)
        self._reached[reached.run] = reached.round
        if reached.resumed:
            # Rounds from before say nothing about the present speed.
            self._bar.reset(self._task, completed=sum(self._reached.values()))
            self._show_once(Notice(f"Resuming {reached.run} after round {reached.round}."))
        else:
            self._bar.advance(self._task, gained)
        self._draw()

    def _show_exchange(self, exchanged: Exchanged) -> None:
        """Show how far a fit from sums has got. Its number of exchanges is not known ahead."""
        if self._task is None:
            return
        text = f"{count(exchanged.exchanges, 'request')} answered by the sites"
        self._bar.update(self._task, detail=text)
        if self._live:
            self._bar.start()
        elif time.monotonic() - self._last_line > _LINE_SECONDS:
            self._last_line = time.monotonic()
            self._console.print(f"{self._bar.tasks[0].description}: {text}")

    def _begin(self, title: str, total: int, unit: str) -> None:
        """Replace the bar by a new one."""
        if self._task is not None:
            self._bar.remove_task(self._task)
        self._task = self._bar.add_task(title, total=total, unit=unit, detail="")

    def _draw(self) -> None:
        """Show the bar, or without a terminal print a line if one is due."""
        task = self._bar.tasks[0]
        if self._live:
            self._bar.start()
        elif time.monotonic() - self._last_line > _LINE_SECONDS and task.time_remaining:
            self._last_line = time.monotonic()
            done = f"{task.fields['unit']} {task.completed:,.0f} of {task.total or 0:,.0f}"
            self._console.print(f"{task.description}: {done}, {duration(task.time_remaining)} left")
