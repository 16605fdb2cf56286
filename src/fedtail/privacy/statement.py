"""What a secure or private run promises, in plain words."""

import math
from typing import NotRequired

from typing_extensions import TypedDict

from fedtail.config.schema import Config
from fedtail.errors import listing
from fedtail.privacy.accounting import Budget

_AT_REAL_SITES = "What follows describes a deployment at real sites."


class PrivacyRecord(TypedDict):
    """A summary's entry on privacy."""

    statement: list[str]
    secure: bool
    #: Whether the summary's counts and scores have noise in them, as at real sites under ε.
    noisy_scores: bool
    #: The rest are only in a private run.
    unit: NotRequired[str]
    epsilon: NotRequired[float]
    delta: NotRequired[float]
    epsilon_if_all_collude: NotRequired[float]
    #: The noise's deviation in a class's count, in each coordinate of its sum, and in its hits.
    noise: NotRequired[dict[str, float]]
    #: The number of features, which is that of a sum's coordinates.
    features: NotRequired[int]


def privacy_record(
    config: Config, budget: Budget | None, sites: int, scalars: list[str], simulated: bool
) -> PrivacyRecord:
    """Return a run's record. `scalars` are the parts that take a number from each site."""
    secure = bool(config.privacy.secure)
    record: PrivacyRecord = {"statement": [], "secure": secure, "noisy_scores": False}
    if budget is None:
        sentences = _secure_sentences(sites, scalars)
    else:
        column = config.data.named_group
        unit = "one record" if column is None else f"all rows of one {column} at one site"
        record["noisy_scores"] = not simulated
        record["unit"] = unit
        record["epsilon"] = budget.epsilon
        record["delta"] = budget.delta
        record["epsilon_if_all_collude"] = budget.epsilon_if_all_collude
        sentences = _private_sentences(budget, unit, config.privacy.declared is not None)
    if simulated:
        sentences.insert(0, _simulation_sentence(is_private=budget is not None))
    record["statement"] = [*sentences, "The protocol has had no outside review."]
    return record


def _simulation_sentence(is_private: bool) -> str:
    text = "This is a simulation, which holds all the data and gives no guarantee"
    if is_private:
        return (
            f"{text}: its noise comes from the seed, and only the model has any. Its counts, "
            f"scores, notices and per-sample files are exact. {_AT_REAL_SITES}"
        )
    return f"{text}: its notices and per-sample files are unmasked. {_AT_REAL_SITES}"


def _secure_sentences(sites: int, scalars: list[str]) -> list[str]:
    clear = "each site's name, its number of training samples and the items that it allows"
    if scalars:
        clear += f", and one number a round from each site for {listing(scalars)}"
    return [
        f"Secure aggregation: the server learns totals over all {sites} sites, and not what one "
        f"site contributed. Apart from totals, it sees {clear}.",
        "The server is trusted to follow the protocol. Sites that collude with it learn the total "
        "over the other sites. If all sites but one collude, they learn that site's own sums.",
        "This is not differential privacy. Nothing limits what the totals, the scores, the names "
        "of classes and categories, or the model reveal about a person.",
    ]


def _private_sentences(budget: Budget, unit: str, is_declared: bool) -> list[str]:
    if budget.secure:
        # Rounding up never understates it.
        alone = math.ceil(budget.epsilon_if_all_collude * 100) / 100
        trust = (
            "The server is trusted to follow the protocol, and each site to add its share of the "
            f"noise. This ε holds even if the server colludes with one of the {budget.sites} "
            f"sites. If all other sites collude with it, ε is {alone:g}."
        )
    else:
        trust = (
            "Each site adds all the noise that its records need, so it trusts nobody else. If all "
            f"other sites collude with the server, ε is still {budget.epsilon:g}."
        )
    schema = "the declared schema"
    if not is_declared:
        schema = "the classes, categories and ranges, which were taken from the data"
    return [
        f"Differential privacy: ε = {budget.epsilon:g} and δ = {budget.delta:g} for {unit}, "
        "over all that the sites release: class counts, the model's sums and the scores.",
        trust,
        f"Not covered: {schema}; the sites' names; how a site reads its files, whether it can, "
        "and how long it takes; and other runs on the same data, which add to ε.",
    ]
