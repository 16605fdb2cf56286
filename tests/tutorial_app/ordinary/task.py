import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(3, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.fc2(self.fc1(x).relu())


def load_data(partition):
    """Only the first partition has the rare class 2."""
    labels = torch.tensor([0] * 60 + [1] * 30 + [2] * (10 if partition == 0 else 0))
    noise = torch.randn(len(labels), 3, generator=torch.Generator().manual_seed(partition))
    return DataLoader(TensorDataset(4 * torch.eye(3)[labels] + noise, labels), 10, shuffle=True)
