"""FedLT-CI's variational model and its objective, Equation 11 of the paper."""

import math
from dataclasses import dataclass

import torch
import zuko
from torch import Tensor, nn

_HIDDEN = 16
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


@dataclass(frozen=True)
class Rounds:
    """Some rounds of observations. The first five have one entry for each (round, participant)."""

    #: Y′_k.
    cosine: Tensor
    #: The encoder's input: Y′_k, and its round's mean and deviation, all on a standard scale.
    context: Tensor
    #: 1 if the client's model entered the round's average, else 0.
    took_part: Tensor
    #: 1/K, with K the round's participants.
    share: Tensor
    #: The round's position in `outcome`.
    round: Tensor
    #: For each round, the standardised Y, and 1 if it was observed at all.
    outcome: Tensor
    observed: Tensor

    def total(self, values: Tensor) -> Tensor:
        """Sum the last dimension over each round's participants."""
        zeros = values.new_zeros(*values.shape[:-1], len(self.outcome))
        return zeros.index_add(-1, self.round, values)


class CausalModel(nn.Module):
    """Networks shared by all clients, so that the participants may change from round to round."""

    def __init__(self, latent: int, components: int, couplings: int) -> None:
        super().__init__()
        self.encoder = _network(3, 2 * latent)  # q(c_k | Y′)
        self.decoder = _network(latent, 1)  # p(Y′_k | c_k)
        self.effect = _network(latent, 1)  # What client k adds to Y when it takes part.
        self.prior = zuko.flows.Flow(  # p(c_k)
            [
                zuko.flows.GeneralCouplingTransform(
                    latent, mask=torch.arange(latent) % 2 == layer % 2, hidden_features=[_HIDDEN]
                )
                for layer in range(couplings)
            ],
            zuko.mixtures.GMM(latent, components=components, covariance_type="diagonal"),
        )
        self.intercept = nn.Parameter(torch.zeros(()))
        self.decoder_noise = nn.Parameter(torch.tensor(-2.0))
        self.outcome_noise = nn.Parameter(torch.zeros(()))

    def encode(self, context: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return draws of c from q(c | Y′), and ln q of each. `noise` is (draw, entry, latent)."""
        mean, spread = self.encoder(context).chunk(2, dim=-1)
        deviation = _positive(spread - 1)
        log_q = -0.5 * noise.square() - deviation.log() - _LOG_ROOT_TWO_PI
        return mean + deviation * noise, log_q.sum(dim=-1)

    def effects(self, context: Tensor, noise: Tensor) -> Tensor:
        """Return τ_k. The outcome is additive, so do(k in) − do(k out) is k's own term."""
        latent, _ = self.encode(context, noise)
        effects: Tensor = self.effect(latent)[..., 0].mean(dim=0)
        return effects

    def loss(self, rounds: Rounds, noise: Tensor, penalty: float) -> Tensor:
        """Return minus Equation 11, plus the penalty, averaged over rounds."""
        latent, log_q = self.encode(rounds.context, noise)
        effects = self.effect(latent)[..., 0]

        # ln q(Y | c). Dividing by √K keeps a sum of K effects on Y's standard scale.
        predicted = self.intercept + rounds.total(effects * rounds.took_part * rounds.share.sqrt())
        log_outcome = _log_normal(rounds.outcome, predicted, self.outcome_noise) * rounds.observed
        # ln q(Y), the mean of q(Y | c) over the draws.
        log_evidence = log_outcome.logsumexp(dim=0) - math.log(len(noise))
        # ln p(Y′ | c) + Σ ln p(c_k) − Σ ln q(c_k | Y′), weighted by q(Y | c)/q(Y).
        log_cosine = _log_normal(
            rounds.context[:, 0], self.decoder(latent)[..., 0], self.decoder_noise
        )
        bound = rounds.total(log_cosine + self.prior().log_prob(latent) - log_q)
        weighted = (log_outcome.detach().softmax(dim=0) * bound).sum(dim=0)

        gap = rounds.total((effects.mean(dim=0) - rounds.cosine).square() * rounds.share)
        loss: Tensor = (penalty * gap - log_evidence - weighted).mean()
        return loss


def _network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.ELU(), nn.Linear(_HIDDEN, outputs))


def _positive(raw: Tensor) -> Tensor:
    """Return a deviation. Its floor keeps densities finite when all observations are the same."""
    return nn.functional.softplus(raw) + 0.02


def _log_normal(value: Tensor, mean: Tensor, raw_deviation: Tensor) -> Tensor:
    """Return the log-density of a Gaussian at `value`."""
    deviation = _positive(raw_deviation)
    return -0.5 * ((value - mean) / deviation).square() - deviation.log() - _LOG_ROOT_TWO_PI
