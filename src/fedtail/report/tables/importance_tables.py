"""Which inputs matter for each class, in a table."""

from fedtail.analysis.run_facts import has_two_classes, ranked_classes
from fedtail.report.tables.table import MANY_CLASSES, Table, difference
from fedtail.scoring.intervals import Estimate
from fedtail.store.importance_file import Importance, Loss
from fedtail.store.summary import Summary

_MOST_INPUTS = 4
MEANING = (
    "When one input is shuffled among a site's test samples, a class's cases lose so many points "
    "of the probability of their class. ± gives 95% intervals. This shows what the model leans on, "
    "and not what causes a class. An input looks weak if another stands in for it, or if it varies "
    "only between sites."
)


def shown_classes(importance: Importance, summary: Summary, most: int) -> list[str]:
    """Return the rarest classes that have test samples, from the commonest of them on."""
    ranked = ranked_classes(summary["partition"])
    if has_two_classes(summary["partition"]):
        # What speaks for one of two classes speaks against the other.
        most = 1
    return [name for name in ranked if name in importance.losses][-most:]


def importance_table(importance: Importance, summary: Summary) -> Table:
    """Return each class's leading inputs. The first is listed even if it may be noise."""
    rows = []
    for name in shown_classes(importance, summary, MANY_CLASSES):
        first, *others = importance.losses[name].items()
        leading = [first, *((column, loss) for column, loss in others if _is_clear(loss))]
        for column, loss in leading[:_MOST_INPUTS]:
            points = difference(Estimate(loss.mean, loss.margin, 1), signed=False)
            rows.append([name, column, points])
    header = ["Class", "Input", "Points lost"]
    shown = (
        f"After a class's first input, up to {_MOST_INPUTS - 1} follow that stand out from noise."
    )
    return Table("importance", "What each class rests on", header, rows, [MEANING, shown], names=2)


def _is_clear(loss: Loss) -> bool:
    return loss.margin is not None and loss.mean > loss.margin
