"""The table of which sites are in which cluster."""

from fedtail.analysis.run_facts import FinishedRun, client_sizes
from fedtail.report.tables.table import Table, amount
from fedtail.store.summary import scores_own_models


def cluster_table(run: FinishedRun) -> Table:
    """Return each cluster's sites and rows. It is empty unless the method has clusters."""
    clusters, sizes = run.summary.get("clusters", []), client_sizes(run.summary["partition"])
    rows = [
        [str(number), ", ".join(sites), amount(sum(sizes[site] or 0 for site in sites))]
        for number, sites in enumerate(clusters, start=1)
    ]
    if len(clusters) == 1:
        note = "The method found no clusters, so all sites use the shared model."
    elif "across_sites" in run.summary:
        note = (
            "--client opens the model of a site's cluster. Each held-out site was scored by the "
            "shared model, as a new site would be."
        )
    elif scores_own_models(run.summary):
        note = (
            "Each site's test rows are scored by its cluster's model, which --client opens. "
            "A site that did not train gets the shared model."
        )
    else:
        note = (
            "--client opens the model of a site's cluster. The test rows are not these sites', so "
            "only the personalised scores use those models."
        )
    header = ["Cluster", "Sites", "Training rows"]
    return Table("clusters", "Clusters of sites", header, rows, [note], names=2)
