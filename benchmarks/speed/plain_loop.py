"""FedAvg as research code usually has it: a DataLoader, a model copy a client, default threads."""

import copy
import random

import torch
from job import PAD, Job
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset


class Shard(Dataset):
    def __init__(self, job: Job, rows: torch.Tensor) -> None:
        self.job, self.inputs, self.labels = job, job.inputs[rows], job.labels[rows]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        sample = self.inputs[index]
        if self.job.images:
            top, left = random.randint(0, 2 * PAD), random.randint(0, 2 * PAD)
            sample = F.pad(sample, (0, 0, PAD, PAD, PAD, PAD))[top : top + 32, left : left + 32]
            sample = self.job.scaled(sample.flip(1) if random.random() < 0.5 else sample)
        return sample, self.labels[index]


def main() -> None:
    job = Job()
    model = job.model(channels_last=False)
    loaders = [DataLoader(Shard(job, rows), job.batch_size, shuffle=True) for rows in job.shards]
    shares = [size / sum(job.sizes) for size in job.sizes]
    for _ in range(job.rounds):
        states = []
        for loader in loaders:
            local = copy.deepcopy(model)
            optimiser = torch.optim.SGD(local.parameters(), job.lr, job.momentum)
            for inputs, labels in loader:
                optimiser.zero_grad()
                F.cross_entropy(local(inputs), labels).backward()
                optimiser.step()
            states.append(local.state_dict())
        pairs = list(zip(shares, states, strict=True))
        model.load_state_dict({key: sum(p * state[key] for p, state in pairs) for key in states[0]})
        job.mark()
    job.finish(model)


if __name__ == "__main__":
    main()
