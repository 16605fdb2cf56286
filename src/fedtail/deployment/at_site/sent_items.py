"""The rows of `sent.csv`: each item that leaves a site, under its name in the plan."""

from collections.abc import Iterator, Mapping

from fedtail.sums.masks import SESSION_KEY, Greet, Masked, statistics_in
from fedtail.sums.policy import Disclosure
from fedtail.sums.statistic import HELD_OUT, Level, Reply, Request, names_under, size


def sent_items(
    request: Request, reply: Reply, disclosure: Disclosure, has_noise: bool
) -> Iterator[tuple[str, str]]:
    """Yield each item of a reply with its content, or for tensors with their size."""
    is_masked = isinstance(request, Masked)
    noise = ", with noise" if has_noise else ""
    if isinstance(request, Greet):
        yield SESSION_KEY.name, _listed(names_under(SESSION_KEY, reply.names))
    for statistic in statistics_in(request):
        if not statistic.is_for(reply.site, ("training", *HELD_OUT)):
            continue
        for item in statistic.named_items():
            is_hidden = is_masked and item.level is not Level.CLEAR
            yield item.name, "masked" if is_hidden else _listed(names_under(item, reply.names))
        for item in statistic.implied_items():
            yield item.name, f"within {statistic.name}"
        if is_masked:
            for key, entry in statistic.layout().items():
                yield _row(disclosure, key, f"shape {entry.shape}, masked{noise}")
    summed_in_clear = {} if is_masked else reply.summed
    for key, tensor in (*summed_in_clear.items(), *reply.shown.items()):
        name, content = _row(
            disclosure, key, f"shape {tuple(tensor.shape)}, {size([tensor]):,} bytes"
        )
        yield name, content + noise


def _row(disclosure: Disclosure, key: str, amount: str) -> tuple[str, str]:
    detail = "" if key in disclosure.items else key.partition("/")[2]
    return disclosure.item(key).name, f"{detail}: {amount}" if detail else amount


def _listed(counts: Mapping[tuple[str, ...], int]) -> str:
    return "; ".join(f"{' / '.join(path)} = {count}" for path, count in counts.items()) or "none"
