"""A client that fits a model by itself, by playing the server of a method that has no rounds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from fedtail.data.dataset import Array
from fedtail.federation.job import Job
from fedtail.federation.loop import call
from fedtail.methods.hook_checks import checked_model_tensors
from fedtail.methods.views import Answers, Rows, Server, Tensors
from fedtail.seeds import generator

#: Gives the client's answer to a part, which has announced these tensors about these rows.
Answer = Callable[[str, Tensors, Rows], Tensors]


def fit_alone(job: Job, client: str, counts: Array, model: Tensors, answer: Answer) -> Tensors:
    """Return the model that the method gives on one client's samples. None of its answers leave."""
    task = replace(job.task, sizes={client: int(counts.sum())})
    if task.counts is not None:
        task = replace(task, counts=torch.from_numpy(counts))

    def query(part: str, announced: Tensors, rows: Rows, _: object) -> Answers:
        sent = answer(part, announced, rows)
        answers = Answers({key: tensor.double() for key, tensor in sent.items()})
        answers.contributors = (client,)
        return answers

    views = {}
    for part in job.method.parts:
        rng = generator(job.seed, "before rounds", part, 0)
        views[part] = Server(
            task, 0, {}, model, (), None, rng, _query=partial(query, part), _warn=lambda _: None
        )
    for part in job.method.using("before_rounds"):
        call(job.method, job.seed, "before_rounds", part, views[part])
    for part in job.method.using("serve"):
        served = call(job.method, job.seed, "serve", part, views[part])
        model = model | checked_model_tensors(part, "serve", served, model, job.resizable)
    return model
