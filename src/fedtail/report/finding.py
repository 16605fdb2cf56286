"""What a run or a comparison found, in a few sentences that claim no more than the seeds show."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fedtail.analysis.effects import Effects
from fedtail.analysis.standings import Block, Row
from fedtail.errors import listing
from fedtail.report.tables.table import count, difference, percent, ranked_classes
from fedtail.scoring.intervals import Estimate, mean_share
from fedtail.store.run_folder import FINISHED

_NAMED_CLIENTS = 3


def run_finding(summary: Mapping[str, Any]) -> str:
    if summary["status"] != FINISHED:
        reason = summary["error"] or "The same command resumes it."
        return f"This run has no scores, since its status is “{summary['status']}”. {reason}"
    final, partition = summary["final"], summary["partition"]
    tested = {
        n: own for n in ranked_classes(partition) if (own := final["per_class"][n])["support"]
    }
    counts = {n: (own["recall"] * own["support"], own["support"]) for n, own in tested.items()}
    who = "The clients' own models find" if summary["personal"] else "The saved model finds"
    if tail := mean_share(counts[name] for name in partition["groups"]["few"] if name in counts):
        mean, low, high = map(percent, tail)
        text = f"{who} on average {mean}% of a rare class's cases (95% interval {low} to {high})"
        text += (
            "." if final["many"] is None else f", and {percent(final['many'])}% of a common one's."
        )
    else:
        text = "No rare class has test samples, so the tail cannot be judged."
    weakest = min(reversed(tested), key=lambda name: tested[name]["recall"])
    return (
        f"{text} Balanced accuracy is {percent(final['balanced'])}%. The weakest class is "
        f"{weakest}, with {counts[weakest][0]:,.0f} of {counts[weakest][1]:,} found."
    )


def clients_finding(effects: Effects) -> str:
    """Empty if the run estimated no effects."""
    column = effects.ranked_by or ""
    spreads = {own.name: own.columns[column] for own in effects.clients if column in own.columns}
    if not (named := min(_NAMED_CLIENTS, len(ranked := [*spreads]) // 2)):
        return ""
    best, worst = spreads[ranked[0]], spreads[ranked[-1]]
    if best.mean <= worst.high and worst.mean >= best.low:
        return "No client's effect on the tail stands out from the swings between rounds."
    basis = "By exact effect" if effects.ranked_by == "exact_effect" else "By estimated effect"
    return (
        f"{basis}, the tail gains most from {listing(ranked[:named])}, and least from "
        f"{listing(ranked[: -named - 1 : -1])}."
    )


def comparison_finding(blocks: Sequence[Block]) -> str:
    runs = [run for block in blocks for row in block.rows for run in row.runs]
    left = sum(run.status != FINISHED for run in runs)
    if left == len(runs):
        return "No run has finished, so there is nothing to compare."
    text = block_finding(blocks[0]) if len(blocks) == 1 else _across(blocks)
    return text + f" {left} of {count(len(runs), 'run')} did not finish." * bool(left)


def ranking(block: Block) -> tuple[str, list[Row]]:
    """The score that ranks, which is Few where it can be measured, and the rows from the best on.

    Rows that pool all the data are references, and do not compete.
    """
    rows = [row for row in block.rows if row.finished]
    rows = [r for r in rows if r.finished[0].summary["partition"]["type"] != "pooled"] or rows
    key = "few" if any(row.by_seed("settled", "few") for row in rows) else "balanced"
    means = {row: own.mean for row in rows if (own := row.mean("settled", key))}
    return key, sorted(means, key=lambda row: -means[row])


def block_finding(block: Block) -> str:
    key, rows = ranking(block)
    if not rows:
        return "No run has finished."
    best, score = rows[0], rows[0].mean("settled", key)
    assert score is not None
    what = "recall of the rare classes" if key == "few" else "balanced accuracy"
    text = "No rare class has test samples. " * (key != "few")
    if len(rows) == 1:
        seeds = count(score.seeds, "seed")
        return f"{text}{best.name} has a {what} of {percent(score.mean)}%, over {seeds}."
    baseline = best.baseline if best.baseline in rows else None
    text += f"{best.name} has the highest {what}, {percent(score.mean)}%"
    if gain := best.above(rival := baseline or rows[1], "settled", key):
        text += f": {_lead(gain, rival)}."
        others = {"balanced": "balanced accuracy", "many": "the common classes"}
        changes = [
            f"{difference(change)} on {name}"
            for other, name in others.items()
            if other != key and (change := best.above(rival, "settled", other))
        ]
        text += f" That comes with {' and '.join(changes)}." * bool(changes)
    else:
        text += "."
    if rival is not rows[1] and (lead := best.above(rows[1], "settled", key)):
        text += f" Against the runner-up, it is {_lead(lead, rows[1])}."
    return text + f" Some of its runs are not counted: {best.unfinished}." * bool(best.unfinished)


def _clear(gain: Estimate | None) -> bool:
    return gain is not None and gain.margin is not None and gain.mean > gain.margin


def _lead(gain: Estimate, other: Row) -> str:
    text = (
        f"{100 * abs(gain.mean):.1f} points {'above' if gain.mean >= 0 else 'below'} {other.name}"
    )
    if gain.margin is None:
        return f"{text}, on one seed, which gives no interval"
    low, high = (f"{100 * (gain.mean + sign * gain.margin):z.1f}" for sign in (-1, 1))
    text += f" (95% interval {low} to {high}, {gain.seeds} seeds)"
    return text if _clear(gain) else f"{text}, which may be noise"


def _across(blocks: Sequence[Block]) -> str:
    found = [(key, rows) for key, rows in map(ranking, blocks) if rows]
    wins = Counter(rows[0].label for _, rows in found)
    (label, times), *others = wins.most_common()
    what = "recall of the rare classes" if all(key == "few" for key, _ in found) else "score"
    text = f"{label} has the highest {what} in {times} of {count(len(found), 'setting')}"
    text += f" ({listing(f'{name} in {own}' for name, own in others)})." if others else "."
    gains = [
        (gain, row.baseline.label)
        for key, rows in found
        for row in [row for row in rows if row.label == label][:1]
        if row.baseline and (gain := row.difference("settled", key))
    ]
    if gains:
        clear = sum(_clear(gain) for gain, _ in gains)
        means = [100 * gain.mean for gain, _ in gains]
        text += (
            f" It differs from {gains[0][1]} by {min(means):+z.1f} to {max(means):+z.1f} points, "
            f"and the 95% interval is above zero in {count(clear, 'setting')}."
        )
    return text
