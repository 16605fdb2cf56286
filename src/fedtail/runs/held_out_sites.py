"""Scoring the sites that one fold of `--folds sites` holds out, each by itself."""

import torch

from fedtail.evaluation.outcomes import outcomes_in, score_for
from fedtail.evaluation.score import BUNDLED_COUNTS
from fedtail.runs.scoreboard import Scoreboard
from fedtail.scoring.across_sites import SiteScores, site_scores
from fedtail.sums.learner import Model


def held_out_site_scores(scoreboard: Scoreboard, model: Model) -> dict[str, dict[str, SiteScores]]:
    """Return a fold's figures by site and class. A fold may hold out several sites."""
    setup, federation = scoreboard.setup, scoreboard.federation
    census = setup.census
    score = score_for(
        federation,
        setup.schema,
        scoreboard.sent_model(model.tensors, setup.config.training.rounds, model.class_mixes),
        final=True,
        mix_ratio=torch.ones(len(census.classes), dtype=torch.float64),
        bundles=federation.allows(BUNDLED_COUNTS),
    )
    trained = census.counts_of(setup.schema.order).sum(axis=0)
    by_site = {}
    for site in setup.config.data.test_clients:
        evidence = outcomes_in(federation, score, federation.total(score, [site]))["test"].evidence
        assert evidence is not None
        by_site[site] = {
            name: site_scores(evidence, label, was_learned=trained[label] > 0)
            for label, name in enumerate(census.classes)
        }
    return by_site
