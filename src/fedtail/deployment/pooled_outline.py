"""`Outline` under secure sums: the shape of all sites' data, as one total of counts by name."""

import json
import math
from collections import Counter
from dataclasses import fields

from fedtail.data import limits
from fedtail.data.dataset import Form
from fedtail.data.names import Finder
from fedtail.data.read.images.decode import Survey
from fedtail.data.read.tables.columns import FEW_VALUES, Profile
from fedtail.deployment.set_up_checks import MixedOutline, SiteOutline
from fedtail.deployment.wire import MULTI_LABEL, Outline
from fedtail.federation.messages import Reply
from fedtail.federation.protected.secure_clients import SecureClients
from fedtail.privacy.name_tables import NameCounts

#: The most distinct values at one site is no sum. All that matters is which of these it reaches.
_WIDTHS = (0, FEW_VALUES + 1, limits.CATEGORIES + 1)


def outline_counts(reply: Reply) -> NameCounts:
    """Return all that a site's reply to `Outline` says."""
    described, counts = reply.described, NameCounts()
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


def pooled_outlines(clients: SecureClients) -> tuple[dict[str, SiteOutline], bool]:
    """Return an outline for each kind of data that the sites have, and if any has several labels.

    The outlines have names for messages.
    """
    _, table = clients.survey(Outline())
    _, counts = clients.counted(Outline(), [], table)
    by_item: dict[str, dict[tuple[str, ...], int]] = {}
    for (item, *rest), count in sorted(counts.items()):
        by_item.setdefault(item, {})[tuple(rest)] = count

    outlines: list[SiteOutline] = [Form.of(json.loads(text)) for (text,) in by_item.get("form", {})]
    columns = _profiles(by_item.get("widest", {}), by_item.get("cells", {}))
    if "size" in by_item:
        sizes = [[*map(int, size), count] for size, count in by_item["size"].items()]
        brightest = max((float(value) for (value,) in by_item.get("brightest", {})), default=None)
        images = Survey(sizes, "coloured" in by_item, brightest)
        if "mixed" in by_item:
            (image_column,) = min(by_item["mixed"])
            outlines.append(MixedOutline(columns, images, image_column))
        else:
            outlines.append(images)
    if "table" in by_item:
        outlines.append(columns)
    named = {f"group {number}": outline for number, outline in enumerate(outlines, start=1)}
    if len(outlines) == 1:
        named = {"the sites' data": outlines[0]}
    return named, MULTI_LABEL in by_item


def _profiles(
    widths: dict[tuple[str, ...], int], cells: dict[tuple[str, ...], int]
) -> dict[str, Profile]:
    """Return each column's profile. Sites may spell its name differently."""
    by_column: dict[str, Counter[str]] = {}
    agreed = {}
    for name, width in widths:
        agreed[name] = Finder(by_column)(name) or name
        counts = by_column.setdefault(agreed[name], Counter())
        counts["widest"] = max(counts["widest"], int(width))
    for (name, kind), count in cells.items():
        by_column[agreed[name]][kind] += count
    kinds = [field.name for field in fields(Profile)]
    return {name: Profile(*(counts[kind] for kind in kinds)) for name, counts in by_column.items()}
