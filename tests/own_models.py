"""Networks as users write them."""

from torch import nn
from torch.nn import functional as F


class Net(nn.Module):
    def __init__(self, num_classes=1000):
        super().__init__()
        self.out = nn.Linear(16, num_classes)
        self.conv, self.drop, self.hidden = nn.Conv2d(3, 4, 3), nn.Dropout(0.1), nn.LazyLinear(16)

    def forward(self, x):
        x = F.relu(self.conv(x))
        return self.out(self.drop(F.relu(self.hidden(x.view(x.size(0), -1)))))


def perceptron(shape, n):
    return nn.Sequential(nn.Linear(shape[0], 5), nn.ReLU(), nn.Linear(5, n), nn.LogSoftmax(1))
