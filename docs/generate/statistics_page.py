"""statistics.md: every item that can leave a site, and how it is protected."""

import re
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module

from markup import inline, names, table
from source import ROOT, comments
from topics import topic

from fedtail.methods.method import Method
from fedtail.methods.registry import BUILT_IN
from fedtail.rounds.items import items_of
from fedtail.sums.statistic import Item, Level, Statistic

_INTRODUCTION = """\
The server learns of a site only through statistics: questions whose answers add up over sites. Each
statistic declares the items that it discloses. A run sends only some of those below, and its plan,
each site's `sent.csv` and the model card list which. A method's items have its name in front, as in
`direct: class_sums`. In the meanings, "it" is the site.

An item's level says what the server must learn of it:"""
_OPTIONAL = "A run goes on without an optional item if a site withholds it, as under `min_count`."
#: The heading for the items of each package or module.
_HEADINGS = {
    "deployment": "Sent by real sites only",
    "agreement": "Sent to agree on the columns and classes",
    "direct": "Sent for direct",
    "logistic": "Sent for logistic",
    "rounds": "Sent in rounds of SGD",
    "site_models": "Sent for each site's own model",
    "evaluation": "Sent to score a model",
    "sums": "Sent for masks and clusters",
}


def blocks() -> Iterator[str]:
    yield "# Statistics"
    yield _INTRODUCTION
    meanings = comments(Level)
    yield table(["Level", "The server learns"], [(each, meanings[each.name]) for each in Level])
    yield _OPTIONAL

    items, statistics = _declared()
    for package, heading in _HEADINGS.items():
        yield f"## {heading}"
        rows = [
            (f"`{item.name}`", inline(item.meaning), inline(item.size), _level(item))
            for item in items.pop(package)
        ]
        yield table(["Item", "Meaning", "Size", "Level"], rows)
    if items:
        raise SystemExit(f"Give {names(items)} a heading in docs/generate/statistics_page.py.")

    yield "## Sent for the parts of SGD methods"
    rows = [
        (f"`{item.name}`", inline(item.meaning), _level(item))
        for name, kind in BUILT_IN.items()
        for item in items_of(Method({name: kind()})).values()
        if item.name.startswith(f"{name}: ")
    ]
    yield table(["Item", "Meaning", "Level"], rows)

    yield "## Items of each statistic"
    yield "A deployment's logs name each request by its statistic."
    asked = defaultdict(set)
    for kind in statistics:
        asked[kind.name].update(item.name for item in kind.items)
    rows = [(f"`{name}`", names(sorted(asked[name]))) for name in sorted(asked) if asked[name]]
    yield table(["Statistic", "Items"], rows)
    yield from topic("Secure aggregation")
    yield from topic("Differential privacy")
    yield from topic("Deployment")
    yield from topic("Evaluation at sites")
    yield from topic("An existing Flower federation")


def _declared() -> tuple[dict[str, list[Item]], list[type[Statistic]]]:
    """Return every item by the package that defines it, and every statistic."""
    packages: dict[Item, str] = {}
    statistics = []
    for path in sorted(ROOT.rglob("*.py")):
        text = path.read_text(encoding="utf-8")
        if "Item(" not in text and "    items = " not in text:
            continue
        parts = path.relative_to(ROOT).with_suffix("").parts
        module = import_module(".".join(["fedtail", *parts]))
        for name in re.findall(r"^(\w+) = Item\(", text, re.MULTILINE):
            packages[getattr(module, name)] = parts[0]
        for name in re.findall(r"^class ([A-Z]\w+)", text, re.MULTILINE):
            kind = getattr(module, name)
            if issubclass(kind, Statistic) and hasattr(kind, "name"):
                statistics.append(kind)
                for item in kind.items:
                    packages.setdefault(item, parts[0])
    items = defaultdict(list)
    for item, package in packages.items():
        items[package].append(item)
    return items, statistics


def _level(item: Item) -> str:
    return f"{item.level}, optional" if item.optional else str(item.level)
