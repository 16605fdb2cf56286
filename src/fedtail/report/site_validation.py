"""The sections of a report on leaving each site out."""

from functools import partial

from fedtail.report.document import Item, Section
from fedtail.report.figures.forest import forest, pooled_by_class
from fedtail.report.tables.across_sites import held_out_site_table, judged_classes, pooled_table
from fedtail.store.summary import Summary

#: Each forest plot takes half a page, so only this many of the rarest classes get one.
_MOST_FORESTS = 12


def new_site_sections(summary: Summary) -> list[Section]:
    """Return what a new site can expect. With many classes, single sites are in a folded part."""
    if "across_sites" not in summary:
        return []
    names = judged_classes(summary)
    by_site: list[Item] = []
    for name in names:
        if name in names[-_MOST_FORESTS:]:
            by_site.append(partial(forest, summary, name))
        by_site.append(held_out_site_table(summary, name))
    if len(names) == 1:
        return [Section("At a new site", [pooled_table(summary), *by_site])]
    return [
        Section("At a new site", [partial(pooled_by_class, summary), pooled_table(summary)]),
        Section("Each site, held out", by_site, folded=True),
    ]
