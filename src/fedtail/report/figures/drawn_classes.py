"""The classes that get a panel in the figures of risks."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Self

from fedtail.report.tables.confusion_tables import Confusions
from fedtail.scoring.class_risks import ClassRisks
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.scores import RiskScores

#: In figures for a paper, and in the report that a run writes itself, which must be quick to draw.
_MOST_FOR_PAPER, _MOST_FOR_RUN = 12, 3


@dataclass(frozen=True)
class DrawnClasses:
    """The classes that get a panel, by name and from the commonest on."""

    risks: Mapping[str, ClassRisks]
    scores: Mapping[str, RiskScores]
    #: If the test samples have another prevalence than risks assume: the risks moved to theirs.
    moved_risks: Mapping[str, ClassRisks]
    #: For captions: a sentence on the classes that get no panel, which begins with a space.
    note: str

    @classmethod
    def of(
        cls,
        evidence: ScoreEvidence | None,
        confusions: Confusions,
        for_paper: bool,
        has_other_test_mix: bool = False,
    ) -> Self:
        """Return the rarer of two classes, or else the rarest ones that have enough cases."""
        if evidence is None:
            return cls({}, {}, {}, "")
        names = confusions.classes
        labels = confusions.ranked() if confusions.positive is None else [confusions.positive]
        rarest_first = ((label, evidence.class_risks(label)) for label in reversed(labels))
        with_enough = ((label, risks) for label, risks in rarest_first if risks.has_enough)
        most = _MOST_FOR_PAPER if for_paper else _MOST_FOR_RUN
        drawn = dict(reversed(list(islice(with_enough, most))))

        moved = {}
        if has_other_test_mix:
            moved = {names[label]: ClassRisks(evidence.risks.of_class(label)) for label in drawn}
        note = ""
        if len(drawn) < len(labels):
            note = f" Shown are the {len(drawn)} rarest of those with five cases or more."
        if len(drawn) == _MOST_FOR_RUN < len(labels) and not for_paper:
            note += f" The command fedtail report draws up to {_MOST_FOR_PAPER}."
        return cls(
            {names[label]: risks for label, risks in drawn.items()},
            {names[label]: confusions.per_class[names[label]] for label in drawn},
            moved,
            note,
        )
