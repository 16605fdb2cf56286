"""The Flower ClientApp. Each Ray actor loads the data and builds the model only once."""

from functools import cache

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from job import Job
from torch.nn import functional as F

app = ClientApp()


@cache
def _loaded() -> tuple[Job, torch.nn.Module]:
    torch.set_num_threads(1)
    job = Job()
    return job, job.model(channels_last=True)


@app.train()
def train(message: Message, context: Context) -> Message:
    job, model = _loaded()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimiser = torch.optim.SGD(model.parameters(), job.lr, job.momentum, fused=True)
    inputs, labels = job.epoch(int(context.node_config["partition-id"]))
    for batch, truth in zip(
        inputs.split(job.batch_size), labels.split(job.batch_size), strict=True
    ):
        optimiser.zero_grad()
        F.cross_entropy(model(batch), truth).backward()
        optimiser.step()
    counted = MetricRecord({"num-examples": len(labels)})
    reply = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": counted})
    return Message(reply, reply_to=message)
