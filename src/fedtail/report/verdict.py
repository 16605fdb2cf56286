"""What a comparison found, in a few sentences that claim no more than the seeds show."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fedtail.analysis.run_facts import headline_name, is_pooled
from fedtail.analysis.standings import MethodRow, ScenarioBlock
from fedtail.errors import listing
from fedtail.report.tables.table import count, difference, percent, repeats
from fedtail.scoring.intervals import Estimate

#: With no interval to judge by, a smaller gain in AUROC counts as none.
_NOTABLE_AUROC = 0.005


@dataclass(frozen=True)
class Ranking:
    """The rows of a block that compete."""

    #: The score that ranks them, which is Few where it can be measured.
    score: str
    #: Each row's settled score, from the best row on.
    means: dict[MethodRow, Estimate]

    @property
    def rows(self) -> list[MethodRow]:
        return list(self.means)


def comparison_finding(blocks: Sequence[ScenarioBlock]) -> str:
    """Return which method leads, and how many runs did not finish."""
    rows = [row for block in blocks for row in block.rows]
    runs = sum(len(row.runs) for row in rows)
    unfinished = sum(len(row.unfinished) for row in rows)
    if unfinished == runs:
        return "No run has finished, so there is nothing to compare."
    text = block_finding(blocks[0]) if len(blocks) == 1 else _finding_across(blocks)
    if unfinished:
        text += f" {unfinished} of {count(runs, 'run')} did not finish."
    return text


def ranking(block: ScenarioBlock) -> Ranking:
    """Return a block's ranking. Rows that pool all the data are references, and do not compete."""
    scored = block.scored_rows
    federated = [row for row in scored if not is_pooled(row.finished[0].summary["partition"])]
    rows = federated or scored
    score = "few" if any(row.by_seed("settled", "few") for row in rows) else "balanced"
    means = {}
    for row in rows:
        mean = row.mean("settled", score)
        if mean is not None:
            means[row] = mean
    best_first = sorted(means, key=lambda row: -means[row].mean)
    return Ranking(score, {row: means[row] for row in best_first})


def block_finding(block: ScenarioBlock) -> str:
    """Return which method leads on one problem, by how much, and at what cost."""
    ranked = ranking(block)
    if not ranked.rows:
        return "No run has finished."
    sentences = []
    if ranked.score != "few":
        sentences.append("No rare class has test samples.")
    best = ranked.rows[0]
    if len(ranked.rows) == 1:
        score = ranked.means[best]
        sentences.append(
            f"{best.name} has a {_score_name(ranked)} of {percent(score.mean)}%, "
            f"over {count(score.seeds, 'seed')}."
        )
        return " ".join(sentences)
    sentences += [*_lead_sentences(ranked), *_against_sites_alone(ranked)]
    if best.unfinished:
        sentences.append(f"Some of its runs are not counted: {best.describe_unfinished()}.")
    return " ".join(sentences)


def _score_name(ranked: Ranking) -> str:
    """Return what the rows are ranked by, in words."""
    if ranked.score != "few":
        return "balanced accuracy"
    return f"{headline_name(ranked.rows[0].finished[0].summary['partition'])} of the rare classes"


def _lead_sentences(ranked: Ranking) -> list[str]:
    """Return the best row's lead over its baseline, and over the runner-up if that is another."""
    best, runner_up = ranked.rows[:2]
    rival = runner_up
    if best.baseline is not None and best.baseline in ranked.means:
        rival = best.baseline

    score = percent(ranked.means[best].mean)
    highest = f"{best.name} has the highest {_score_name(ranked)}, {score}%"
    gain = best.above(rival, "settled", ranked.score)
    if gain is None:
        sentences = [f"{highest}."]
    else:
        sentences = [f"{highest}: {_lead(gain, rival)}."]
        changes = _other_changes(best, rival, ranked.score)
        if changes:
            sentences.append(f"That comes with {' and '.join(changes)}.")
        sentences += _ranking_sentences(best, rival, ranked.score, gain)

    lead = best.above(runner_up, "settled", ranked.score)
    if rival is not runner_up and lead is not None:
        sentences.append(f"Against the runner-up, it is {_lead(lead, runner_up)}.")
    return sentences


def _ranking_sentences(row: MethodRow, rival: MethodRow, score: str, gain: Estimate) -> list[str]:
    """Return a sentence if a gain in recall comes with no better ranking of those classes."""
    change = row.above(rival, "final", "auc", score)
    if change is None or gain.mean <= 0:
        return []
    if _is_clear(change) or (change.margin is None and change.mean > _NOTABLE_AUROC):
        return []
    how_much = "no better" if change.mean <= 0 else "not clearly better"
    return [
        f"Its ranking of those classes is {how_much} ({difference(change)} points of AUROC), so "
        f"the gain may only be a moved threshold, which --sensitivity gives {rival.name} too."
    ]


def _against_sites_alone(ranked: Ranking) -> list[str]:
    """Return the best shared model's lead over the best personal ones, with both corrected."""
    alone = [row for row in ranked.rows if row.finished[0].summary["personal"]]
    shared = [row for row in ranked.rows if row not in alone]
    if not (alone and shared):
        return []
    path = ("final", "corrected", ranked.score)
    rival = max(alone, key=lambda row: sum(row.by_seed(*path).values()) / len(row.finished))
    gain = shared[0].above(rival, *path)
    if gain is None:
        return []
    is_already_stated = ranked.rows[:2] == [shared[0], rival]
    if is_already_stated and gain == shared[0].above(rival, "settled", ranked.score):
        return ["Both have the same class correction."]
    return [f"With the same class correction for both, {shared[0].name} is {_lead(gain, rival)}."]


def _other_changes(row: MethodRow, rival: MethodRow, ranked_by: str) -> list[str]:
    """Return a phrase for the difference in each score that a lead may have cost."""
    phrases = []
    for score, name in (("balanced", "balanced accuracy"), ("many", "the common classes")):
        change = row.above(rival, "settled", score)
        if score != ranked_by and change is not None:
            phrases.append(f"{difference(change)} on {name}")
    return phrases


def _is_clear(gain: Estimate) -> bool:
    """Return whether a gain's whole interval lies above zero."""
    return gain.margin is not None and gain.mean > gain.margin


def _lead(gain: Estimate, other: MethodRow) -> str:
    """Return a gain over another row as a phrase, with how far it can be trusted."""
    direction = "above" if gain.mean >= 0 else "below"
    text = f"{100 * abs(gain.mean):.1f} points {direction} {other.name}"
    if gain.margin is None:
        return f"{text}, on one seed, which gives no interval"
    low = 100 * (gain.mean - gain.margin)
    high = 100 * (gain.mean + gain.margin)
    text += f" (95% interval {low:z.1f} to {high:z.1f}, {repeats(gain)})"
    return text if _is_clear(gain) else f"{text}, which may be noise"


def _finding_across(blocks: Sequence[ScenarioBlock]) -> str:
    """Return which method leads in the most settings, and how it differs from the baseline."""
    rankings = [ranked for ranked in map(ranking, blocks) if ranked.rows]
    all_by_tail = all(ranked.score == "few" for ranked in rankings)
    what = _score_name(rankings[0]) if all_by_tail else "score"
    contested = [ranked for ranked in rankings if len({row.label for row in ranked.rows}) > 1]
    if not contested:
        return _ranges_across(rankings, what)
    rankings = contested
    wins = Counter(ranked.rows[0].label for ranked in rankings)
    (winner, times), *others = wins.most_common()
    text = f"{winner} has the highest {what} in {times} of {count(len(rankings), 'setting')}"
    if others:
        other_wins = listing(f"{label} in {settings}" for label, settings in others)
        text += f" ({other_wins})"
    against_baseline = _gains_across(winner, rankings)
    return f"{text}." if against_baseline is None else f"{text}. {against_baseline}"


def _ranges_across(rankings: Sequence[Ranking], what: str) -> str:
    """Return the range of each method's score, where no setting has two methods to compare."""
    by_method: dict[str, list[float]] = {}
    for ranked in rankings:
        best = ranked.rows[0]
        by_method.setdefault(best.label, []).append(ranked.means[best].mean)
    sentences = []
    for label, scores in by_method.items():
        ends = " to ".join(dict.fromkeys(f"{percent(end(scores))}%" for end in (min, max)))
        sentences.append(f"{label} has a {what} of {ends}, over {count(len(scores), 'setting')}.")
    return " ".join(sentences)


def _gains_across(label: str, rankings: Sequence[Ranking]) -> str | None:
    """Return the range of a method's gains over the settings, or None if it has no baseline."""
    gains = []
    baselines = []
    for ranked in rankings:
        row = next((row for row in ranked.rows if row.label == label), None)
        if row is None or row.baseline is None:
            continue
        gain = row.above(row.baseline, "settled", ranked.score)
        if gain is not None:
            gains.append(gain)
            baselines.append(row.baseline.label)
    if not gains:
        return None
    points = [100 * gain.mean for gain in gains]
    clear = count(sum(map(_is_clear, gains)), "setting")
    return (
        f"It differs from {baselines[0]} by {min(points):+z.1f} to {max(points):+z.1f} points, "
        f"and the 95% interval is above zero in {clear}."
    )
