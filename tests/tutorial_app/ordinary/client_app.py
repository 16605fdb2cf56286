import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.nn import functional as F

from ordinary.task import Net, load_data

app = ClientApp()


def received(message, context):
    model = Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model, load_data(context.node_config["partition-id"])


@app.train()
def train(message, context):
    model, loader = received(message, context)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for inputs, labels in loader:
        optimiser.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimiser.step()
    metrics = MetricRecord({"num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content=content, reply_to=message)


@app.evaluate()
def evaluate(message, context):
    model, loader = received(message, context)
    inputs, labels = loader.dataset.tensors
    loss = F.cross_entropy(model(inputs), labels).item()
    metrics = MetricRecord({"eval_loss": loss, "num-examples": len(labels)})
    return Message(content=RecordDict({"metrics": metrics}), reply_to=message)
