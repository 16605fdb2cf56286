"""`methods.md`: a draft of a paper's methods section, from what a run did."""

from collections.abc import Callable

from fedtail.analysis.run_facts import (
    client_sizes,
    counted_samples,
    has_two_classes,
    is_multi_label,
    is_pooled,
    is_regression,
    ranked_classes,
)
from fedtail.config.mends import FORMS
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.errors import listing
from fedtail.report.formats.markup import escaped
from fedtail.report.paper import analysis
from fedtail.report.paper.facts import Facts, Sentences, ToAdd
from fedtail.report.tables import run_tables
from fedtail.report.tables.patient_tables import CRITERIA, REASONS, copies_sentence, lacks_ids
from fedtail.report.tables.privacy_tables import has_noisy_scores, statement
from fedtail.report.tables.table import count
from fedtail.scoring.sample_size import USUAL_R_SQUARED, cases_needed, shortfalls

_INTRODUCTION = (
    "fedtail wrote this draft from the run's records. Only the authors can supply what stands in "
    "bold brackets. Check every sentence before you use it."
)
#: Lists of sites, classes and inputs name so many.
_MOST_NAMED = 40
_COLUMN_TYPES = {
    "number": "Numbers or numeric codes",
    "boolean": "Yes or no",
    "date": "Dates",
    "category": "Categories",
}
_CORRECTIONS = {
    "rename": "Columns were renamed",
    "missing": "These values were read as missing",
    "map": "Values were recoded",
    "rescale": "Numbers were rescaled by a factor and any offset",
}


def methods_draft(facts: Facts) -> str:
    """Return the draft as Markdown."""
    parts = [f"# Methods: {escaped(run_tables.run_title(facts.summary))}", _INTRODUCTION]
    for title, write in SECTIONS.items():
        parts += [f"## {title}", " ".join(map(_as_markdown, write(facts)))]
    return "\n\n".join(parts) + "\n"


def _as_markdown(sentence: str) -> str:
    if isinstance(sentence, ToAdd):
        return f"**[Authors: {escaped(sentence)}]**"
    return escaped(sentence)


def _intended_use(facts: Facts) -> Sentences:
    if facts.study.intended_use:
        yield f"The model's intended use is as follows. {_as_sentence(facts.study.intended_use)}"
    else:
        yield ToAdd(
            "The intended use is missing. Say who will use the model, on which patients and for "
            "which decision, as intended_use under [study] in config.toml."
        )


def _data_and_sites(facts: Facts) -> Sentences:
    partition = facts.summary["partition"]
    sites = list(client_sizes(partition))
    named = f"{count(len(sites), 'site')} ({listing(sites, _MOST_NAMED)})"
    source = run_tables.data_name(facts.summary["config"])
    if facts.is_deployed:
        yield f"The data were held at {named}, and each site's rows stayed at that site."
    elif is_pooled(partition):
        yield f"All training rows of the data set “{source}” were pooled in one place."
    elif facts.has_dealt_sites:
        yield (
            f"Federated learning was simulated on one computer, with the rows of the data set "
            f"“{source}” dealt to {count(len(sites), 'simulated site')}."
        )
    else:
        yield f"Federated learning was simulated on one computer that held the rows of {named}."
    if excluded := facts.option("exclude.clients"):
        yield f"These sites were excluded from training: {listing(excluded, _MOST_NAMED)}."
    yield from _rows(facts)
    yield ToAdd(
        "Describe the source and design, the setting, the dates of accrual and follow-up, the "
        "eligibility criteria of sites and patients, any treatments, and the ethical approval."
    )


def _rows(facts: Facts) -> Sentences:
    if "patients" not in facts.summary:
        yield ToAdd("This run has no record of the rows that were left out. Give their number.")
        return
    patients = facts.summary["patients"]
    flow, everyone = patients["flow"], patients["table"]["groups"][0]
    reasons = [f"{rows:,} {REASONS[reason]}" for reason, rows in flow["left_out"].items()]
    if reasons:
        yield (
            f"Of {count(flow['read'], 'row')} that were read, we left out {'; '.join(reasons)}. "
            f"That left {everyone['rows']:,} for the analysis."
        )
    else:
        yield f"All {count(flow['read'], 'row')} that were read entered the analysis."
    if everyone["patients"] == everyone["rows"]:
        return
    if lacks_ids(facts.summary):
        yield copies_sentence(patients["table"])
    else:
        yield (
            f"They came from {count(everyone['patients'], 'patient')}, as told apart by their ids. "
            "Where there were no ids, rows with equal inputs counted as one patient's, though they "
            "need not be."
        )


def _outcome(facts: Facts) -> Sentences:
    partition, label = facts.summary["partition"], facts.option("data.label")
    classes = ranked_classes(partition)
    outcome = f"The outcome (“{label}” in the data)" if label else "The outcome"
    if has_two_classes(partition):
        yield f"{outcome} was binary: “{classes[1]}” (the event) or “{classes[0]}”."
    elif is_multi_label(partition):
        yield (
            f"{outcome} had {len(classes):,} labels, of which a row could have any number: "
            f"{listing(classes, _MOST_NAMED)}. Where a label was unknown, the row did not count "
            "for that label."
        )
    else:
        yield f"{outcome} had {len(classes):,} classes: {listing(classes, _MOST_NAMED)}."
    if facts.study.outcome:
        yield f"It was defined as follows. {_as_sentence(facts.study.outcome)}"
    else:
        yield ToAdd(
            "The outcome's definition is missing. Say what counts as a case, and how and when it "
            "was assessed, as outcome under [study] in config.toml."
        )
    yield ToAdd("Say who assessed it, and whether they were blind to the predictors.")


def _predictors(facts: Facts) -> Sentences:
    scaling = facts.scaling
    if scaling is None:
        yield ToAdd("The model file cannot be read, so list the predictors.")
        return
    columns = facts.columns
    if scaling.kind != "table":
        shape = "×".join(map(str, scaling.raw_shape))
        yield f"The input was one {scaling.kind} of {shape} values."
    elif not columns and not scaling.blocks:
        yield "The input was one image."
    elif columns:
        yield f"The model was given {count(len(columns), 'predictor')}."
        for kind, title in _COLUMN_TYPES.items():
            if names := [column.name for column in columns if column.type == kind]:
                yield f"{title}: {listing(names, _MOST_NAMED)}."
    if texts := facts.option("data.text"):
        yield f"Free text came from: {listing(texts, _MOST_NAMED)}."
    if any(column.type == "image" for column in scaling.columns):
        yield "Each row also had an image."
    if ignored := facts.option("data.ignore"):
        yield f"We left out these columns: {listing(ignored, _MOST_NAMED)}."
    yield ToAdd("Say how the predictors were chosen, and how and when each was measured.")


def _preparation(facts: Facts) -> Sentences:
    corrections = {option: facts.option(f"data.{option}") for option in FORMS}
    for option, items in corrections.items():
        if items:
            yield f"{_CORRECTIONS[option]}: {'; '.join(items)}."
    if not any(corrections.values()):
        yield "The run's options corrected no values."
    if facts.is_deployed:
        yield ToAdd("Add any corrections that a site made in its own file.")
    if facts.is_private:
        source = "a declared schema"
        if not facts.option("privacy.declared"):
            source = "a schema that was drafted from the data"
        yield f"The classes, the categories and the numbers' ranges were fixed by {source}."
    elif facts.summary["data"]["protects_patients"] and facts.columns:
        yield (
            f"Columns that looked like identifiers were not used, and categories of under "
            f"{FEWEST_PATIENTS} training patients were not named."
        )
    if facts.columns and not facts.is_private:
        yield "Numbers were scaled by means and deviations from the training rows alone."
        yield from _far_values(facts)
    yield ToAdd("Describe any cleaning before the run, and answer any warnings in the model card.")


def _far_values(facts: Facts) -> Sentences:
    if is_regression(facts.summary):
        yield "Far values entered the regression as they were."
    elif facts.scaling is not None and any(facts.scaling.ranges):
        yield (
            "Beyond limits that were calculated from the training rows, the model compressed "
            "a number, so that far values had little more effect than the limit."
        )
    if "patients" in facts.summary:
        described = facts.summary["patients"]["table"]["characteristics"]
        if capped := [one["name"] for one in described if "limits" in one]:
            yield (
                "For the means and SDs in the tables of patients, far values were capped in: "
                f"{listing(capped, _MOST_NAMED)}."
            )


def _missing_values(facts: Facts) -> Sentences:
    scaling = facts.scaling
    if scaling is None or not facts.columns:
        yield ToAdd("Say whether any inputs were missing or incomplete.")
        return
    if facts.is_private:
        yield (
            "A missing number counted as the middle of its declared range, or as 0 in a column of "
            "0 and 1. Where the schema allows for missing values, an indicator marked it."
        )
        return
    with_gaps = [scaling.columns[index].name for index in scaling.flagged]
    with_empty = [column.name for column in scaling.columns if "" in (column.categories or ())]
    if with_gaps:
        yield (
            "A missing number was replaced by the training mean, or by 0 in a column of 0 and 1, "
            f"and marked by an indicator. This concerned: {listing(with_gaps, _MOST_NAMED)}."
        )
    if with_empty:
        yield f"Missing was a category of its own in: {listing(with_empty, _MOST_NAMED)}."
    if with_gaps or with_empty:
        yield "No row was left out for a missing predictor, and there was no multiple imputation."
        yield ToAdd("Say why values were missing, and whether they will be in practice too.")
    else:
        yield (
            "No predictor had a missing value in the training rows. In new rows, a missing number "
            "counts as the training mean, or as 0 in a column of 0 and 1."
        )
    if any(column.type == "category" for column in facts.columns):
        yield (
            "A category that the model does not name, such as a new one, sets all its column's "
            "indicators to 0. So does a missing one, unless missing is a category of that column."
        )
    marks = [f"{scaling.columns[index].name} = {value:g}" for index, value, _ in scaling.stand_ins]
    if marks and not is_regression(facts.summary):
        yield f"These values looked like codes for missing, and had indicators: {listing(marks)}."
    elif marks:
        yield ToAdd(f"These values look like codes for missing. Check them: {listing(marks)}.")


def _sample_size(facts: Facts) -> Sentences:
    partition, size = facts.summary["partition"], facts.summary.get("sample_size")
    if size is None or not size["cases"]:
        noise = ", as counted with noise" if has_noisy_scores(facts.summary) else ""
        rows = count(sum(counted_samples(partition).values()), "training row")
        yield f"There were {rows}{noise}."
        yield ToAdd("Justify the sample size. fedtail has not calculated one for this run.")
        return
    each = "" if has_two_classes(partition) else " for each outcome against the rest,"
    yield (
        f"We applied the criteria of Riley et al. (2019) to {size['parameters']:,} predictor "
        f"parameters,{each} assuming a Nagelkerke R² of {USUAL_R_SQUARED}: {CRITERIA}."
    )
    if lacking := shortfalls(size):
        yield f"The training rows fell short: {listing(lacking, _MOST_NAMED)}."
    else:
        name, cases = next(iter(size["cases"].items()))
        yield (
            f"They were met: “{name}” needed {cases_needed(size, name):,} cases, and the "
            f"{size['rows'][name]:,} training rows had {cases:,}."
        )
    yield ToAdd("Say how the study's size was decided. This check was made once the data existed.")


def _privacy(facts: Facts) -> Sentences:
    yield from statement(facts.summary)
    if "privacy" not in facts.summary:
        yield "Neither secure aggregation nor differential privacy was used."
        if facts.is_deployed:
            yield "The server saw what each site sent, which the model card lists."
    if "patients" in facts.summary:
        yield (
            f"The tables of patients hide cells of under {FEWEST_PATIENTS} patients, and the cells "
            "that would give those away by subtraction."
        )


def _software(facts: Facts) -> Sentences:
    summary = facts.summary
    versions = dict(summary["versions"])
    our_version = versions.pop("fedtail")
    others = listing(f"{package} {version}" for package, version in versions.items())
    yield f"We used fedtail {our_version} ({others}), with the random seed {summary['seed']}."
    if "ended" in summary:
        yield f"The run ended on {summary['ended']}."
    else:
        yield ToAdd("Give the date of the analysis, which this run did not record.")
    yield (
        "The file model.safetensors holds the model with its preprocessing, and fedtail predict "
        "applies it to new rows. The file config.toml holds the run's options."
    )
    if is_regression(facts.summary):
        yield "The model card gives the regression's full equation."
    yield ToAdd("Say where the model, the code and the data can be had, and on what terms.")


def _as_sentence(words: str) -> str:
    """Return the authors' words with a full stop, unless they end a sentence already."""
    words = words.strip()
    return words if words.endswith((".", "!", "?")) else f"{words}."


SECTIONS: dict[str, Callable[[Facts], Sentences]] = {
    "Intended use": _intended_use,
    "Data and sites": _data_and_sites,
    "Outcome": _outcome,
    "Predictors": _predictors,
    "Data preparation": _preparation,
    "Missing values": _missing_values,
    "Sample size": _sample_size,
    "Model": analysis.model,
    "Class imbalance": analysis.imbalance,
    "Validation": analysis.validation,
    "Differences between sites": analysis.between_sites,
    "Measures": analysis.measures,
    "Output and thresholds": analysis.thresholds,
    "Privacy": _privacy,
    "Software": _software,
}
