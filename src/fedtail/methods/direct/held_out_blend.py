"""The held-out scores of the heads that are blended, as announced and as clients compute them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedtail.methods.direct.feature_moments import sampled_features
from fedtail.methods.direct.forest_counts import out_of_bag_votes
from fedtail.methods.direct.linear_heads import LinearHead, held_out_scores
from fedtail.methods.direct.questions import Named, prefixed, under
from fedtail.methods.direct.row_samples import Rows
from fedtail.methods.views import Client, Tensors
from fedtail.models.fixed.blended_head import forest_scores


def announce_heads(
    described_map: Named, heads: Sequence[LinearHead], forests: Sequence[Named]
) -> Tensors:
    """Return the announcement from which `held_out_terms` gives these heads' scores."""
    arguments = {**described_map, "sizes": torch.tensor([len(heads), len(forests)])}
    for index, head in enumerate(heads):
        arguments |= prefixed(f"head{index}", head.held_out)
    for index, forest in enumerate(forests):
        arguments |= prefixed(f"forest{index}", forest)
    return arguments


def held_out_terms(
    client: Client, asked: Named
) -> Iterator[tuple[Rows, list[Tensor], list[Tensor]]]:
    """Yield the sampled rows in chunks, with the held-out scores of each head and each forest."""
    head_count, forest_count = asked["sizes"].tolist()
    heads = [under(f"head{index}", asked) for index in range(head_count)]
    forests = [under(f"forest{index}", asked) for index in range(forest_count)]
    grouped = client.groups is not None
    for rows, features in sampled_features(client, asked):
        by_head = [held_out_scores(head, rows, features)[0] for head in heads]
        votes = [out_of_bag_votes(forest, rows, features, grouped)[0] for forest in forests]
        yield rows, by_head, list(map(forest_scores, votes))
