"""What a site's owner should know before a private run, which itself never fails on a row."""

import shlex

from fedtail.config.declared import read_schema
from fedtail.config.deployment_options import SiteOptions
from fedtail.config.schema import Config
from fedtail.data.dataset import UNUSED, Dataset
from fedtail.data.declaring import conformed
from fedtail.data.patients import ids
from fedtail.data.read import paths, sources
from fedtail.data.read.declared_samples import read_declared
from fedtail.data.read.reading import Reading
from fedtail.errors import FedtailError


def doubts_about_cells(site: SiteOptions, config: Config) -> list[str]:
    """Return what a private run would leave out of the site's data, or take as empty."""
    assert config.privacy.declared is not None
    schema, options = read_schema(config.privacy.declared), site.data_options(config.data)
    read = read_declared(schema, options, site.name)
    dataset = conformed(read, schema, bool(options.exact_names), may_be_empty=True)
    doubts = [notice.with_cells or notice.text for notice in dataset.notices]
    if not len(dataset.labels) or (dataset.sides is not None and (dataset.sides == UNUSED).all()):
        doubts.append("Warning: the run can use none of its samples, so it would send only noise.")
    return doubts


def doubts_about_unit(site: SiteOptions, config: Config) -> list[str]:
    """Return a warning if ε is for one row, and some patient has several."""
    if config.data.named_group is not None:
        return []
    reading = Reading(site.data_options(config.data), site=site.name)
    try:
        found = paths.find(sources.locate(site.data), reading)
        tables = paths.table_roles(found, reading) if isinstance(found, list) else {}
    except FedtailError as error:
        return [f"Warning: could not check whether its rows repeat a patient. {error}"]
    for table in tables.values():
        no_inputs = table.fields["labels"][:, None][:, :0]
        column, patients = ids.patient_ids(Dataset("table", no_inputs, **table.fields)) or (
            "",
            None,
        )
        if patients is not None and ids.repeats(patients):
            return [
                f"Warning: by {column!r}, its rows repeat a patient. An ε for one row protects a "
                "patient with several far less: with ten rows, ε = 1 becomes about 14. Ask for a "
                f"plan with --group-column {shlex.quote(column)}, and insist on it with "
                "`group_column` in the site's file."
            ]
    return []
