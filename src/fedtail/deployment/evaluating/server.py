"""An evaluation at its server: the plan, the exchanges, and the folder of results.

The models may be from this deployment or from another study, however old. The plan names each by
its SHA-256. Results go to `deployment/evaluation`, then `evaluation-2` and so on, with
`summary.json`, `report.html`, the plan and the logs. Every site receives the models, and the total
of scored rows in each class.

- Masks are as in the deployment, and three sites must have rows to score. `--no-secure` adds counts
  by site.
- The sums are exact, so a deployment with `--epsilon` is refused, and a site with an
  `epsilon_limit` refuses. A method that has only personal models is refused too.
- All sites get the model's file, so one site's own offsets are taken out of it, and the shared
  model is scored. A model from `fedtail adapt` goes as it is.
- Two models must have the same classes. They get paired differences with 95% intervals in log loss,
  the Brier score, and each class's sensitivity, AUROC and AUROC within sites. The headline goes by
  log loss alone.
- The intervals keep a patient's rows together, but count a patient at two sites twice. The AUROC's
  interval is DeLong's, for which sites are sent both models' summed score histograms.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from fedtail import files
from fedtail.config.deployment_options import ServerOptions
from fedtail.config.schema import Config
from fedtail.data.dataset import Array
from fedtail.data.split.partition import class_groups
from fedtail.deployment import records
from fedtail.deployment.connected_sites import ConnectedSites, Link
from fedtail.deployment.consent import planned_item
from fedtail.deployment.evaluating.models import model_path, planned_model
from fedtail.deployment.evaluating.statistics import (
    RANK_DIFFERENCES,
    ROW_COUNTS,
    CompareModels,
    CompareRanks,
    ScoreRows,
    ScoreSaved,
    evaluation_disclosure,
)
from fedtail.deployment.evaluating.summary import EvaluatedModel, EvaluationSummary, RowCounts
from fedtail.deployment.outline import IDENTITY, Consents, policy_in
from fedtail.deployment.pages.data_protection import Sent, record_document, write_page
from fedtail.deployment.plan import Plan
from fedtail.deployment.remote import Exchanges, SitesInSetUp
from fedtail.deployment.terms import Terms
from fedtail.errors import FedtailError, listing
from fedtail.evaluation.outcomes import Outcomes, outcomes_in
from fedtail.evaluation.predictions import SentModel
from fedtail.evaluation.score import BUNDLED_COUNTS, PAIRED_SUMS, SCORE_HISTOGRAMS, SITE_PAIRS
from fedtail.events import Connected, Event, Failed, Monitor, Notice
from fedtail.migrate import FORMAT
from fedtail.privacy.key_roster import FEWEST_SITES
from fedtail.report.tables.table import count
from fedtail.runs.disclosure import sent_to
from fedtail.scoring.bundles import MOST_CLASSES
from fedtail.scoring.confusion import to_stored
from fedtail.scoring.evidence import ScoreEvidence, ranking_scores
from fedtail.scoring.paired import Differences, auroc_differences, paired_differences
from fedtail.scoring.scores import score
from fedtail.scoring.within_sites import SitePairs, warnings_of_sites, within_sites
from fedtail.store import model_file, run_folder
from fedtail.sums.federation import Federation
from fedtail.sums.masks import Masks
from fedtail.sums.statistic import Statistic, under

#: Up to this share of rows may be unlike the training data without a warning.
_USUAL_SHARE_OF_ODD_ROWS = 0.02
_NOTHING_TO_SCORE = (
    "The sites have no rows to score: {trained:,} are of patients who trained a model, and "
    "{of_other_classes:,} of classes that it lacks. Evaluate it once they have new patients. Its "
    "own run's report has its scores on the old ones."
)
_ADAPTED = (
    "Model {} was adapted on some site's rows, of which real sites keep no record. If those rows "
    "are scored here, its calibration looks too good."
)
_TOO_FEW_TO_MASK = (
    "Only {sites_with_rows} of the sites have rows to score, so masks would not hide their sums. "
    "Wait until three have, or add --no-secure, to which each site's owner must agree."
)


@dataclass(frozen=True)
class Evaluated:
    """A finished evaluation."""

    folder: Path
    summary: EvaluationSummary
    #: Each model's histograms, unless some site withheld them.
    evidence: Sequence[ScoreEvidence | None]


def evaluation_plan(config: Config, folder: Path, models: int) -> Plan:
    """Return the plan, without its sites, to score the models that have been copied to a folder."""
    planned = tuple(planned_model(model_path(folder, position)) for position in range(models))
    items = {
        name: planned_item(item)
        for name, item in evaluation_disclosure(config, models).items.items()
    }
    items[BUNDLED_COUNTS.name] = items[BUNDLED_COUNTS.name].model_copy(
        update={"only_for": "repeated patients"}
    )
    return Plan(
        version=version("fedtail"),
        configs=(config,),
        items=tuple(items.values()),
        code=tuple(sorted({name for model in planned for name in model.code})),
        models=planned,
    )


def serve_evaluation(
    options: ServerOptions, link: Link, folder: Path, names: Sequence[str], monitor: Monitor | None
) -> Evaluated:
    """Score the models of the plan in `options`, called `names`, and write the summary."""
    log = partial(records.log_event, folder, monitor=monitor)

    def log_connections(event: Event) -> None:
        if isinstance(event, Notice | Connected):
            log(event)

    connected = ConnectedSites(link, options, log_connections)
    exchanges = Exchanges(connected, options, folder, lambda text: log(Notice(text)))
    plan, run = exchanges.plan, secrets.token_hex(8)
    disclosure = evaluation_disclosure(plan.config, len(plan.models))
    sites = SitesInSetUp(
        exchanges, Terms(run=run, config=plan.config), disclosure, plan.sites, None
    )
    masks = Masks(sites, plan.key_roster) if plan.is_masked else None
    with run_folder.locked(folder):
        try:
            if options.wait_for_all:
                connected.wait_for_approval(plan.digest)
            federation = Federation(sites, disclosure, masks=masks)
            evaluated = _Evaluation(federation, plan, folder).carry_out(names)
        except FedtailError as error:
            sites.call_off(str(error))
            log(Failed(str(error)))
            raise
        for text in evaluated.summary["warnings"]:
            log(Notice(f"Warning: {text}"))
        files.write_json(folder / run_folder.SUMMARY, evaluated.summary)
        sites.close()
        traffic = records.traffic([folder], [run])
        sent = Sent("the sites", records.today(), list(evaluated.summary["sent"]), *traffic)
        write_page(folder, record_document(plan, sent, None))
    return evaluated


class _Evaluation:
    """The exchanges of one evaluation. Every site must answer each."""

    def __init__(self, federation: Federation, plan: Plan, folder: Path) -> None:
        self._federation = federation
        self._plan = plan
        self._folder = folder
        self._paths = [model_path(folder, position) for position in range(len(plan.models))]
        models = [model_file.load(path)[0] for path in self._paths]
        self._target = models[0].target
        self._groups = class_groups(np.array(models[0].training_mix), models[0].group_shares)
        self._warnings = [
            _ADAPTED.format(number)
            for number, metadata in enumerate(models, start=1)
            if metadata.adaptation is not None
        ]

    def carry_out(self, names: Sequence[str]) -> Evaluated:
        plan, target, federation = self._plan, self._target, self._federation
        tally, counts = self._score_rows()
        site_pairs = SitePairs()
        if plan.is_masked:
            site_pairs = SitePairs(tuple(tally.tolist()), len(plan.sites))
        scores = [self._score(at, counts, site_pairs) for at in range(len(plan.models))]
        compared: list[Statistic] = []
        if federation.allows(PAIRED_SUMS):
            compared = [CompareModels(len(target), site_pairs)]
        totals = federation.totals([*scores, *compared], plan.sites)
        outcomes = [
            outcomes_in(federation, statistic, total)["test"]
            for statistic, total in zip(scores, totals, strict=False)
        ]
        evidence = [of_model.evidence for of_model in outcomes]
        difference = None
        if compared:
            difference = self._difference(totals[-1].sums[PAIRED_SUMS.name].numpy(), evidence)
        summary: EvaluationSummary = {
            "format": FORMAT,
            "status": run_folder.FINISHED,
            "date": records.today(),
            "plan": plan.digest,
            "sites": list(plan.sites),
            "secure": plan.is_masked,
            "classes": list(target.classes),
            "multi_label": target.multi_label,
            "groups": {
                group: [target.classes[label] for label in labels]
                for group, labels in self._groups.items()
            },
            "rows": {"scored": int(target.samples(tally)), **counts._asdict()},
            "models": [self._model(at, name, outcomes[at]) for at, name in enumerate(names)],
            "warnings": self._warnings,
            "sent": {IDENTITY.name: IDENTITY.meaning, **sent_to(federation)},
        }
        if difference is not None:
            summary["difference"] = difference
        return Evaluated(self._folder, summary, evidence)

    def _score_rows(self) -> tuple[Array, RowCounts]:
        """Send the models, and return the tally of the scored rows, and the other counts."""
        plan, target, federation = self._plan, self._target, self._federation
        contents = tuple(torch.from_numpy(np.fromfile(path, np.uint8)) for path in self._paths)
        asked = [ScoreRows(contents, target.tally_size), Consents()]
        counted, consents = federation.totals(asked, plan.sites)
        disclosure = federation.disclosure
        policies = [policy_in(reply, disclosure) for reply in consents.by_site.values()]
        federation.allowed = frozenset(
            name
            for name in disclosure.optional
            if all(policy.allows(disclosure.items[name]) for policy in policies)
        )
        sums = {key: total.round().long() for key, total in under(ROW_COUNTS, counted.sums).items()}
        tally, counts = sums["scored"].numpy(), RowCounts(*sums["other"].tolist())
        if not counts.sites_with_rows:
            raise FedtailError(_NOTHING_TO_SCORE.format(**counts._asdict()))
        if plan.is_masked and counts.sites_with_rows < FEWEST_SITES:
            raise FedtailError(_TOO_FEW_TO_MASK.format(**counts._asdict()))
        withheld = [name for name in disclosure.optional if name not in federation.allowed]
        if withheld:
            self._warnings.append(
                f"Some site does not allow {listing(withheld)}, so the scores that need those are "
                "missing. A site with a `min_count` also leaves out its smaller classes."
            )
        self._warnings += _warnings_of_rows(counts, int(target.samples(tally)))
        unscored = np.array(target.classes)[target.cases(tally) == 0]
        if len(unscored):
            self._warnings.append(
                f"No scored row has {listing(unscored, 5)}, so no score covers it."
            )
        return tally, counts

    def _score(self, position: int, counts: RowCounts, site_pairs: SitePairs) -> ScoreSaved:
        """Return the request for one model's scores, with its risks as it states them."""
        classes, allows = len(self._target), self._federation.allows
        has_histograms = allows(SCORE_HISTOGRAMS)
        has_bundles = counts.sites_with_groups > 0 and classes <= MOST_CLASSES
        return ScoreSaved(
            SentModel({}),
            classes,
            self._target.multi_label,
            sides=("test",),
            final=True,
            mix_ratio=torch.ones(classes, dtype=torch.float64) if has_histograms else None,
            bundles=has_histograms and has_bundles and allows(BUNDLED_COUNTS),
            site_pairs=site_pairs if has_histograms and allows(SITE_PAIRS) else None,
            position=position,
        )

    def _difference(self, paired: Array, evidence: Sequence[ScoreEvidence | None]) -> Differences:
        """Return the paired differences. That of the overall AUROC takes one more exchange."""
        classes, federation = self._target.classes, self._federation
        difference = paired_differences(paired, classes)
        overall = [of_model.scores for of_model in evidence if of_model is not None]
        if overall and federation.allows(RANK_DIFFERENCES):
            sent = tuple(torch.from_numpy(np.stack([one.cells, one.counts])) for one in overall)
            total = federation.total(CompareRanks(len(classes), sent), self._plan.sites)
            variances = total.sums[RANK_DIFFERENCES.name].numpy()
            difference["auroc"] = auroc_differences(variances, paired, overall, classes)
        return difference

    def _model(self, position: int, name: str, outcomes: Outcomes) -> EvaluatedModel:
        """Return one model's scores, and note any warning that they call for."""
        planned, multi_label = self._plan.models[position], self._target.multi_label
        scores = score(outcomes.counts, self._target.classes, self._groups)
        ranking = ranking_scores(outcomes.evidence, scores["per_class"], self._groups, multi_label)
        within = {}
        if outcomes.evidence is not None and outcomes.evidence.site_pairs is not None:
            pairs, per_class = outcomes.evidence.site_pairs, ranking["per_class"]
            within = within_sites(pairs, per_class, multi_label, out_of_fold=False)
            whose = f"Model {position + 1}: " if len(self._plan.models) > 1 else ""
            for text in warnings_of_sites(within, per_class, multi_label):
                self._warnings.append(whose + text)
        assert outcomes.confusion is not None
        by_site = {site: to_stored(own) for site, own in outcomes.confusion_by_client.items()}
        return {
            "name": name,
            "digest": planned.digest,
            "method": planned.method,
            "scores": {**scores, **ranking},
            "confusion": {"all": to_stored(outcomes.confusion), "clients": by_site},
            "within_sites": within,
        }


def _warnings_of_rows(counts: RowCounts, scored: int) -> list[str]:
    """Return what makes the scored rows doubtful. Each site's own log has the details."""
    warnings = []
    if counts.sites_that_cannot_tell:
        warnings.append(
            f"At {count(counts.sites_that_cannot_tell, 'site')} that helped to train a model, no "
            "row is recognised from then. If such rows are still there, the scores are too good."
        )
    if counts.of_other_classes:
        warnings.append(
            f"Left out {count(counts.of_other_classes, 'row')} of classes that the model lacks."
        )
    if counts.unusual > _USUAL_SHARE_OF_ODD_ROWS * scored:
        warnings.append(
            f"{counts.unusual / scored:.0%} of the scored rows are mostly empty, or far outside "
            "the training data. Check the units and codes. The sites' logs name the columns."
        )
    if counts.sites_with_new_categories:
        warnings.append(
            f"At {count(counts.sites_with_new_categories, 'site')}, some categories are new to a "
            "model, and count as none of the known ones. Each site's terminal names its own."
        )
    return warnings
