"""A client that fits a model by itself, by playing the server of a method that has no rounds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fedtail.methods.hook_checks import checked_model_tensors
from fedtail.methods.views import Answers, Rows, Server, Tensors
from fedtail.rounds.job import Job
from fedtail.rounds.server_hooks import call
from fedtail.seeds import generator
from fedtail.sums.federation import Federation
from fedtail.sums.learner import Learner, Model
from fedtail.sums.policy import Disclosure, Policy
from fedtail.sums.site import Site
from fedtail.sums.transport import InProcess

#: Gives the client's answer to a part, which has announced these tensors about these rows.
Answer = Callable[[str, Tensors, Rows], Tensors]


def fit_alone(job: Job, site: Site, model: Tensors, answer: Answer) -> Tensors:
    """Return the model that the method gives on one client's samples. None of its answers leave."""
    labels = site.holdings.samples.labels[site.rows().positions]
    sizes = {site.name: len(labels)}
    schema = replace(job.schema, sizes=sizes, tally=tuple(job.target.tally(labels).tolist()))
    task = replace(job.task, sizes=sizes)
    if task.counts is not None:
        task = replace(task, counts=schema.counts, others=schema.others)

    def query(part: str, announced: Tensors, rows: Rows, _: object) -> Answers:
        sent = answer(part, announced, rows)
        answers = Answers({key: tensor.double() for key, tensor in sent.items()})
        answers.contributors, answers.by_site = (site.name,), {site.name: sent}
        return answers

    def fit(learner: Learner) -> Model:
        disclosure = Disclosure.of(learner.statistics(schema))
        itself = InProcess([replace(site, policy=Policy(disclosure))])
        return learner.fit(Federation(itself, disclosure, seed=job.seed), schema)

    views = {}
    for part in job.method.parts:
        rng = generator(job.seed, "before rounds", part, 0)
        views[part] = Server(task, 0, {}, model, (), None, rng, _warn=lambda _: None, _fit=fit)
        views[part]._query = partial(query, part)
    for part in job.method.using("before_rounds"):
        call(job.method, job.seed, "before_rounds", part, views[part])
    for part in job.method.using("serve"):
        served = call(job.method, job.seed, "serve", part, views[part])
        model = model | checked_model_tensors(part, "serve", served, model, job.resizable)
    return model
