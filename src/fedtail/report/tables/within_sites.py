"""The AUROC within sites, beside the overall one."""

from collections.abc import Mapping

from fedtail.report.tables.confusion_tables import Confusions
from fedtail.report.tables.table import Table, bracketed_if_known
from fedtail.scoring.within_sites import Explained, WithinSites, both_aurocs

_EXPLAINED: dict[Explained, str] = {
    "none": "none found",
    "some": "some",
    "most": "most",
    "unknown": "perhaps all",
}
_NOTE = (
    "Where prevalence differs between sites, a model can raise its overall AUROC just by "
    "recognising the site. The AUROC within sites rules that out, since it compares a case only "
    "with non-cases at the same site. The last column says how much of the overall AUROC above 0.5 "
    "is due to recognising sites."
)


def within_sites_table(found: Mapping[str, WithinSites], confusions: Confusions) -> Table:
    """Return each class's two AUROCs. It has no rows if the run has no AUROC within sites."""
    rows = []
    for name in (confusions.classes[label] for label in confusions.shown_labels):
        if name not in found:
            continue
        scores, within = confusions.per_class[name], found[name]
        overall = bracketed_if_known(scores["auroc"], scores["intervals"]["auroc"], 3)
        at_sites = bracketed_if_known(within["auroc"], within["interval"], 3)
        rows.append([name, overall, at_sites, _EXPLAINED[within["explained_by_sites"]]])
    header = [confusions.name_title, "Overall", "Within sites", "Due to sites"]
    title = confusions.titled("AUROC overall and within sites")
    return Table("within-sites", title, header, rows, [_NOTE])


def within_sites_finding(found: Mapping[str, WithinSites], confusions: Confusions) -> str:
    """Return the headline's sentence on an overall AUROC that is clearly the higher, or ""."""
    for explained in ("most", "some"):
        both = both_aurocs(found, confusions.per_class, confusions.multi_label, explained)
        if both:
            return (
                f"The AUROC of {both}: {explained} of that score comes from telling apart sites "
                "where cases are more and less common."
            )
    return ""
