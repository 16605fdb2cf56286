"""A fixed model whose logits are mixed with those of a trained network."""

from torch import Tensor, nn


class SecondOpinion(nn.Module):
    """Return (1 − share)·(the network's logits) + share·(its own for the same inputs)."""

    def __init__(self, backbone: nn.Module, head: nn.Module, share: float) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.share = share

    def forward(self, inputs: Tensor, logits: Tensor) -> Tensor:
        fixed_logits: Tensor = self.head(self.backbone(inputs))
        return (1 - self.share) * logits + self.share * fixed_logits
