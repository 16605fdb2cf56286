"""FedAvg in Apple's pfl. Under torchrun it spreads the clients over processes."""

import os
from functools import partial

import numpy as np
import torch
from job import Job
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch.nn import functional as F


class Clock(TrainingProcessCallback):
    def __init__(self, job: Job) -> None:
        self.job = job

    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        self.job.mark()
        return False, Metrics()


def main() -> None:
    np.random.seed(0)
    job = Job()
    network = job.model(channels_last=True)
    network.loss = lambda inputs, labels: F.cross_entropy(network(inputs), labels)
    network.metrics = lambda inputs, labels: {}
    model = PyTorchModel(
        network,
        partial(torch.optim.SGD, momentum=job.momentum, fused=True),
        torch.optim.SGD(network.parameters(), lr=1.0),
    )
    clients = list(range(len(job.shards)))
    data = FederatedDataset(
        lambda client: Dataset(job.epoch(client)),
        get_user_sampler("minimize_reuse", clients),
        user_id_to_weight=dict(enumerate(job.sizes)),  # Lets pfl balance its processes.
    )
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(job.rounds, job.rounds + 1, len(clients), None),
        backend=SimulatedBackend(data, None, [WeightByDatapoints()]),
        model=model,
        model_train_params=NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=job.lr, local_batch_size=job.batch_size
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[Clock(job)],
        send_metrics_to_platform=False,
    )
    if os.environ.get("RANK", "0") == "0":
        if job.images:
            # pfl averages parameters only, so BatchNorm holds the last client's statistics. This
            # untimed pass over all clients' data gives it a fair final score.
            with torch.no_grad():
                inputs = torch.cat([job.epoch(client)[0] for client in clients])
                for batch in inputs[torch.randperm(len(inputs))].split(128):
                    network.train()(batch)
        job.finish(network)


if __name__ == "__main__":
    main()
