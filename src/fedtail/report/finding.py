"""What a run or a comparison found, in a few sentences that claim no more than the seeds show."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fedtail.analysis.effects import Effects
from fedtail.analysis.run_facts import FinishedRun, is_pooled, ranked_classes
from fedtail.analysis.standings import MethodRow, ScenarioBlock
from fedtail.errors import listing
from fedtail.report.tables.table import count, difference, percent
from fedtail.scoring.intervals import Estimate, mean_share
from fedtail.store.summary import Summary

_NAMED_CLIENTS = 3
_SCORE_NAMES = {"few": "recall of the rare classes", "balanced": "balanced accuracy"}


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


def unfinished_finding(summary: Summary) -> str:
    """Return why a run has no scores."""
    reason = summary["error"] or "The same command resumes it."
    return f"This run has no scores, since its status is “{summary['status']}”. {reason}"


def run_finding(run: FinishedRun) -> str:
    """Return how well the final model finds the rare classes, and which class is its weakest."""
    recalls = {}
    found_of_all = {}
    for name in ranked_classes(run.summary["partition"]):
        scores = run.final["per_class"][name]
        if scores["recall"] is not None:
            recalls[name] = scores["recall"]
            found_of_all[name] = (scores["recall"] * scores["support"], scores["support"])
    rare = run.summary["partition"]["groups"]["few"]
    tail = mean_share(found_of_all[name] for name in rare if name in found_of_all)
    # Of equally weak classes, the rarest is named.
    weakest = min(reversed(recalls), key=lambda name: recalls[name])
    found, support = found_of_all[weakest]
    unscored = [name for name in run.summary["classes"] if name not in recalls]
    text = (
        f"{_tail_sentence(run, tail)} Balanced accuracy is {percent(run.final['balanced'])}%. "
        f"The weakest class is {weakest}, with {found:,.0f} of {support:,} found."
    )
    if unscored:
        text += f" No score includes {listing(unscored, 5)}, for want of test samples."
    return text


def _tail_sentence(run: FinishedRun, tail: tuple[float, float, float] | None) -> str:
    """Return the rare classes' mean recall with its interval, beside that of the common ones."""
    if tail is None:
        return "No rare class has test samples, so the tail cannot be judged."
    who = "The clients' own models find" if run.summary["personal"] else "The saved model finds"
    mean, low, high = map(percent, tail)
    text = f"{who} on average {mean}% of a rare class's cases (95% interval {low} to {high})"
    if run.final["many"] is None:
        return f"{text}."
    return f"{text}, and {percent(run.final['many'])}% of a common one's."


def with_clients_finding(text: str, effects: Effects) -> str:
    """Return `text`, followed by the finding on the clients if there is one."""
    finding = clients_finding(effects)
    return text if finding is None else f"{text} {finding}"


def clients_finding(effects: Effects) -> str | None:
    """Return who helps the tail most and least, or None unless several clients have effects."""
    column = effects.ranked_by
    if column is None:
        return None
    ranked = [client for client in effects.clients if column in client.columns]
    named = min(_NAMED_CLIENTS, len(ranked) // 2)
    if not named:
        return None
    best = ranked[0].columns[column]
    worst = ranked[-1].columns[column]
    if best.mean <= worst.high and worst.mean >= best.low:
        return "No client's effect on the tail stands out from the swings between rounds."
    basis = "By exact effect" if column == "exact_effect" else "By estimated effect"
    most = listing(client.name for client in ranked[:named])
    least = listing(client.name for client in reversed(ranked[-named:]))
    return f"{basis}, the tail gains most from {most}, and least from {least}."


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
            f"{best.name} has a {_SCORE_NAMES[ranked.score]} of {percent(score.mean)}%, "
            f"over {count(score.seeds, 'seed')}."
        )
        return " ".join(sentences)
    sentences += _lead_sentences(ranked)
    if best.unfinished:
        sentences.append(f"Some of its runs are not counted: {best.describe_unfinished()}.")
    return " ".join(sentences)


def _lead_sentences(ranked: Ranking) -> list[str]:
    """Return the best row's lead over its baseline, and over the runner-up if that is another."""
    best, runner_up = ranked.rows[:2]
    rival = runner_up
    if best.baseline is not None and best.baseline in ranked.means:
        rival = best.baseline

    score = percent(ranked.means[best].mean)
    highest = f"{best.name} has the highest {_SCORE_NAMES[ranked.score]}, {score}%"
    gain = best.above(rival, "settled", ranked.score)
    if gain is None:
        sentences = [f"{highest}."]
    else:
        sentences = [f"{highest}: {_lead(gain, rival)}."]
        changes = _other_changes(best, rival, ranked.score)
        if changes:
            sentences.append(f"That comes with {' and '.join(changes)}.")

    lead = best.above(runner_up, "settled", ranked.score)
    if rival is not runner_up and lead is not None:
        sentences.append(f"Against the runner-up, it is {_lead(lead, runner_up)}.")
    return sentences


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
    text += f" (95% interval {low:z.1f} to {high:z.1f}, {gain.seeds} seeds)"
    return text if _is_clear(gain) else f"{text}, which may be noise"


def _finding_across(blocks: Sequence[ScenarioBlock]) -> str:
    """Return which method leads in the most settings, and how it differs from the baseline."""
    rankings = [ranked for ranked in map(ranking, blocks) if ranked.rows]
    wins = Counter(ranked.rows[0].label for ranked in rankings)
    (winner, times), *others = wins.most_common()
    all_by_tail = all(ranked.score == "few" for ranked in rankings)
    what = _SCORE_NAMES["few"] if all_by_tail else "score"
    text = f"{winner} has the highest {what} in {times} of {count(len(rankings), 'setting')}"
    if others:
        other_wins = listing(f"{label} in {settings}" for label, settings in others)
        text += f" ({other_wins})"
    against_baseline = _gains_across(winner, rankings)
    return f"{text}." if against_baseline is None else f"{text}. {against_baseline}"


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
