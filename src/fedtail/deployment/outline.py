"""The first exchange with real sites: what they allow, and the shape of their data.

A simulation has no need of it, since its one reader sees all the data.
"""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from fedtail.agreement.counts import SetUpStatistic
from fedtail.config.options import separated
from fedtail.config.schema import Data
from fedtail.data import limits
from fedtail.data.dataset import Form
from fedtail.data.names import Finder, column_key
from fedtail.data.read.images.decode import Survey, common_form
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.columns import FEW_VALUES, Profile, choose_columns, decide
from fedtail.data.read.tables.mending import check_mends
from fedtail.deployment.at_site.site_data import MULTI_LABEL, site_data
from fedtail.deployment.identity import NAME_AND_VERSION
from fedtail.errors import FedtailError, listing
from fedtail.events import texts
from fedtail.models.network import Network
from fedtail.privacy.name_tables import NameCounts
from fedtail.runs.shared_inputs import largest_side
from fedtail.sums.policy import Disclosure, Policy
from fedtail.sums.site import Site
from fedtail.sums.statistic import Item, Level, RejectedError, Reply, SideSizes, names_under
from fedtail.sums.total import Total

IDENTITY = Item(
    NAME_AND_VERSION,
    "its name, its version of fedtail, and the hash of the plan that it has approved",
    "one line",
    Level.CLEAR,
)
CONSENTS = Item(
    "consents", "the items that it allows, and any minimum count", "a list of names", Level.CLEAR
)
COLUMN_OUTLINE = Item(
    "column outline",
    "its columns' names and how many cells are numbers, dates or distinct; or its images' sizes",
    "about ten counts for each column",
)
#: The most distinct values at one site is no sum. All that matters is which of these it reaches.
_WIDTHS = (0, FEW_VALUES + 1, limits.CATEGORIES + 1)


@dataclass(frozen=True)
class MixedOutline:
    """A table's columns, and the sizes of the images that it lists."""

    columns: dict[str, Profile]
    images: Survey
    image_column: str


#: The shape of some data: a fixed form, its images' sizes, its columns, or both of those.
DataOutline = Form | Survey | dict[str, Profile] | MixedOutline


@dataclass(frozen=True)
class Consents(SetUpStatistic):
    """What each site allows, so that the server asks for no optional item that one would refuse."""

    name = "consents"
    items = (CONSENTS,)

    def named_items(self) -> Sequence[Item]:
        return self.items

    def reply(self, site: Site) -> Reply:
        reply = Reply(site.name)
        for item in site.policy.allow or ():
            reply.names[CONSENTS.name, "allow", item] = 1
        if site.policy.min_count is not None:
            reply.names[CONSENTS.name, "min_count"] = site.policy.min_count
        return reply


def policy_in(reply: Reply, disclosure: Disclosure) -> Policy:
    """Return the policy that a site has told of in its reply to `Consents`."""
    told = names_under(CONSENTS, reply.names)
    allow = [path[-1] for path in told if path[:1] == ("allow",)]
    return Policy(disclosure, allow, told.get(("min_count",)))


@dataclass(frozen=True)
class Outline(SetUpStatistic):
    """The kind of a site's data, with counts of its cells or of its images' sizes."""

    name = "outline"
    items = (COLUMN_OUTLINE,)

    def named_items(self) -> Sequence[Item]:
        return self.items

    def reply(self, site: Site) -> Reply:
        counts = outline_counts(site_data(site).outline())
        return Reply(site.name, names={(COLUMN_OUTLINE.name, *at): n for at, n in counts.items()})

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        if len(outlines_in(names_under(COLUMN_OUTLINE, reply.names), is_one_site=True)) != 1:
            raise RejectedError("its outline is not that of one kind of data")


def outline_counts(described: Mapping[str, Any]) -> NameCounts:
    """Return a site's outline as counts by name, which add up over sites."""
    counts = NameCounts()
    counts[MULTI_LABEL,] = int(MULTI_LABEL in described)
    if "form" in described:
        counts["form", json.dumps(described["form"])] = 1
    if "images" in described:
        images = described["images"]
        for height, width, count in images["sizes"]:
            counts["size", str(height), str(width)] = count
        counts["coloured",] = int(images["coloured"])
        if images["brightest"] is not None:
            # Only the number of bits in use matters.
            bits = math.ceil(images["brightest"]).bit_length()
            counts["brightest", str(2**bits - 1)] = 1
    if "image column" in described:
        counts["mixed", described["image column"]] = 1
    elif "columns" in described:
        counts["table",] = 1
    for name, profile in described.get("columns", {}).items():
        for kind, count in profile.items():
            if kind == "widest":
                counts["widest", name, str(max(w for w in _WIDTHS if w <= count))] = 1
            else:
                counts["cells", name, kind] = count
    return +counts


def outlines_in(counts: NameCounts, is_one_site: bool) -> list[DataOutline]:
    """Return an outline for each kind of data in one site's counts, or in a total of them."""
    by_kind: dict[str, dict[tuple[str, ...], int]] = {}
    for (kind, *rest), count in counts.items():
        by_kind.setdefault(kind, {})[tuple(rest)] = count
    outlines: list[DataOutline] = [Form.of(json.loads(text)) for (text,) in by_kind.get("form", {})]
    columns = _profiles(by_kind.get("widest", {}), by_kind.get("cells", {}), is_one_site)
    if "size" in by_kind:
        sizes = [[*map(int, size), count] for size, count in by_kind["size"].items()]
        brightest = max((float(value) for (value,) in by_kind.get("brightest", {})), default=None)
        images = Survey(sizes, "coloured" in by_kind, brightest)
        if "mixed" in by_kind:
            (image_column,) = min(by_kind["mixed"])
            outlines.append(MixedOutline(columns, images, image_column))
        else:
            outlines.append(images)
    if "table" in by_kind:
        outlines.append(columns)
    return outlines


def _profiles(
    widths: Mapping[tuple[str, ...], int], cells: Mapping[tuple[str, ...], int], is_one_site: bool
) -> dict[str, Profile]:
    """Return each column's profile. In a total, sites may have spelled its name differently."""
    by_column: dict[str, Counter[str]] = {}
    agreed = {}
    for name, width in widths:
        agreed[name] = name if is_one_site else Finder(by_column)(name) or name
        counts = by_column.setdefault(agreed[name], Counter())
        counts["widest"] = max(counts["widest"], int(width))
    for (name, kind), count in cells.items():
        by_column[agreed[name]][kind] += count
    kinds = [field.name for field in fields(Profile)]
    return {name: Profile(*(counts[kind] for kind in kinds)) for name, counts in by_column.items()}


def named_outlines(total: Total, is_masked: bool) -> dict[str, DataOutline]:
    """Return each site's outline by its name, or under masks one for each kind of data."""
    if not is_masked:
        by_site = {name: names_under(COLUMN_OUTLINE, r.names) for name, r in total.by_site.items()}
        return {name: outlines_in(told, is_one_site=True)[0] for name, told in by_site.items()}
    outlines = outlines_in(names_under(COLUMN_OUTLINE, total.names), is_one_site=False)
    if len(outlines) == 1:
        return {"the sites' data": outlines[0]}
    return {f"group {number}": outline for number, outline in enumerate(outlines, start=1)}


def has_several_labels(total: Total) -> bool:
    """Return whether some site has a sample with several labels, or with none."""
    return (COLUMN_OUTLINE.name, MULTI_LABEL) in total.names


def form_of(outlines: Mapping[str, Any], options: Data, network: Network) -> tuple[Form, list[str]]:
    """Return the form that suits all these sites' outlines, and notices."""
    kinds = {name: _kind_of(outline) for name, outline in outlines.items()}
    if len(set(kinds.values())) > 1:
        holdings = listing(f"{name} has {kind}" for name, kind in kinds.items())
        raise FedtailError(f"The sites' data differs: {holdings}.")
    first = next(iter(outlines.values()))
    if isinstance(first, Form):
        return first, []
    reading = Reading(options, largest_side=largest_side(network))
    if isinstance(first, Survey):
        return common_form(outlines.values(), reading), []
    if not isinstance(first, MixedOutline):
        return _table_form(outlines, options)
    image = common_form([outline.images for outline in outlines.values()], reading)
    tables = {name: outline.columns for name, outline in outlines.items()}
    if not (options.text or choose_columns(tables, options)[0]):
        return image, []
    form, notices = _table_form(tables, options)
    return replace(form, image=image, image_column=first.image_column, white=image.white), notices


def _table_form(outlines: Mapping[str, Any], options: Data) -> tuple[Form, list[str]]:
    """Return the form of tables with these profiles of their columns, and notices."""
    free_text = sorted(separated(options.text or (), lambda _: False), key=column_key)
    roles = filter(None, [options.label, options.named_group, *free_text])
    check_mends(options.mends, [*roles, *(name for o in outlines.values() for name in o)], outlines)
    columns, notices = decide(outlines, options)
    finders = {name: Finder(profiles) for name, profiles in outlines.items()}
    for column in columns:
        lacking = [name for name, find in finders.items() if not find(column.name)]
        if lacking:
            raise FedtailError(
                f"The column {column.name!r} is missing at {listing(lacking)}. Add it there, empty "
                "if need be, or leave it out everywhere with data.ignore."
            )
    return Form("table", (len(columns),), columns, pixels=False, texts=tuple(free_text)), texts(
        notices
    )


def _kind_of(outline: DataOutline) -> str:
    if isinstance(outline, Form):
        return f"{outline.kind}s of shape {outline.shape}"
    if isinstance(outline, MixedOutline):
        return "a table with images"
    return "image files" if isinstance(outline, Survey) else "a table"
