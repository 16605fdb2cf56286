"""`Statistic`: a typed question to the sites, whose answers add up.

A statistic declares the items that it discloses and the layout of its answer. A site's consent,
its record of what it sent, the server's checks of a reply, the masks and the noise all follow from
those two declarations.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from numpy.typing import NDArray
from pydantic import ConfigDict
from torch import Tensor

from fedtail.privacy.name_tables import NameCounts
from fedtail.sums.arguments import map_tensors, tensors_in

if TYPE_CHECKING:
    from fedtail.sums.schema import Schema
    from fedtail.sums.site import Site

Tensors = dict[str, Tensor]
Side = Literal["training", "validation", "test"]
#: A site's number of rows on each side of its split. A side that it lacks is left out.
SideSizes = Mapping[str, int]
HELD_OUT: tuple[Side, ...] = ("validation", "test")


class Level(StrEnum):
    """What the server must learn of an item."""

    #: Only its total over the sites, so masks can hide each site's share.
    TOTALS = "totals"
    #: Each site's own value, which says so little that it is sent unmasked in a secure run too.
    CLEAR = "clear"
    #: Each site's own value. A secure run refuses it.
    BY_SITE = "by site"


@dataclass(frozen=True)
class Item:
    """One thing that a site discloses, as its plan, its log and the model card name it."""

    name: str
    #: What it is, in words for the site's owner.
    meaning: str
    #: How many numbers it has, in words that hold for any data.
    size: str = ""
    level: Level = Level.TOTALS
    #: Whether the run goes on without it if some site withholds it, as under a `min_count`.
    optional: bool = False
    #: Whether it counts the site's rows, each at most once. The server rejects impossible counts,
    #: and a site with a `min_count` sends no count below that.
    counts_rows: bool = False
    #: Whether it describes nothing smaller than a whole class. A site with a `min_count` withholds
    #: every other optional item.
    whole_classes: bool = False
    #: Its share of a private run's budget. Giving one promises that a record or patient moves the
    #: item by a Euclidean length of at most 1. A private run refuses an item that has none.
    budget_share: float | None = None

    def key(self, detail: str) -> str:
        """Return the key of one of the item's tensors, where it has several."""
        return f"{self.name}/{detail}"


@dataclass(frozen=True)
class Entry:
    """The form of one tensor in a site's answer."""

    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    shape: tuple[int, ...]
    #: Under masks a number takes 8 bytes, or 4 if this is int32.
    dtype: torch.dtype = torch.float64
    #: Whether values may be of any size, as a raw column's are. Masks then give each 512 bits.
    any_scale: bool = False
    #: Under masks, the bits after the binary point, if the usual number does not suit.
    fraction_bits: int | None = None
    #: The side of the split without which a site leaves this tensor out.
    side: Side | None = None
    #: Whether the lengths may differ between sites, which only a tensor that is shown may.
    varies: bool = False

    @classmethod
    def like(cls, tensor: Tensor) -> "Entry":
        """Return the entry that has this tensor's shape and type."""
        return cls(tuple(tensor.shape), tensor.dtype)


#: The entries of an answer by key. A key is an item's name, or comes from `Item.key`.
Layout = dict[str, Entry]


@dataclass
class Reply:
    """One site's answer to one statistic."""

    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    site: str
    #: The tensors that the server adds up.
    summed: Tensors = field(default_factory=dict)
    #: The tensors that the server reads site by site.
    shown: Tensors = field(default_factory=dict)
    #: Counts under names that the server does not know yet, such as categories. They add up too.
    #: Each key begins with its item's name.
    names: dict[tuple[str, ...], int] = field(default_factory=dict)

    def tensors(self) -> list[Tensor]:
        """Return every tensor that it holds."""
        return [*self.summed.values(), *self.shown.values()]


class RejectedError(Exception):
    """A reply cannot be an honest site's. The message says why, as in “it sent NaN”."""


@dataclass(frozen=True)
class Request:
    """Something that the server sends to sites. Its fields are checked by type on arrival."""

    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    #: Its name in logs and on the wire.
    name: ClassVar[str]

    def sends_once(self) -> bool:
        """Return whether sites should keep its large arguments, since they may be needed again."""
        return True


@dataclass(frozen=True)
class Statistic(Request):
    """A question to the sites. Subclass it as a frozen dataclass, whose fields are its arguments.

    A field may hold a tensor, a number, a text, or a dataclass, tuple, list or dict of those.
    Most statistics define only `name`, `items`, `layout` and `compute`.
    """

    #: All that it can disclose.
    items: ClassVar[tuple[Item, ...]] = ()
    #: The side of the split whose budget it draws on in a private run.
    budget_side: ClassVar[Side] = "training"
    #: Whether the server rejects a site whose unmasked sums are far larger than the others'. That
    #: does not suit scores, which shape no model, or sums of values that have no bound.
    rejects_outliers: ClassVar[bool] = True

    def layout(self) -> Layout:
        """Return the shape and type of each tensor that `compute` gives, whatever the rows."""
        return {}

    def compute(self, site: "Site") -> Tensors:
        """Return one site's sums. Those of two sites must add up to the sums of all their rows."""
        return {}

    @classmethod
    def disclosed(cls, schema: "Schema") -> Sequence[Item]:
        """Return those of `items` that it discloses of data with this schema."""
        return cls.items

    def is_for(self, site: str, sides: Collection[str]) -> bool:
        """Return whether a site with rows on these sides of its split has anything to add."""
        return "training" in sides

    def treats_alike(self, sites: Collection[str]) -> bool:
        """Return whether it asks the same of each of these sites, as a masked total must."""
        return True

    def shown_layout(self) -> Layout:
        """Return the layout of the tensors that the server reads site by site."""
        return {}

    def named_items(self) -> Sequence[Item]:
        """Return the items that it answers in `Reply.names`. Masks then need two exchanges."""
        return ()

    def implied_items(self) -> Sequence[Item]:
        """Return items that a site must allow for it, although no key of the reply names them."""
        return ()

    def replies(self, sites: Sequence["Site"]) -> list[Reply]:
        """Return the replies of sites in one process. Override it to share work among them."""
        device = sites[0].device
        placed = self if device.type == "cpu" else map_tensors(self, lambda t: t.to(device))
        return [
            Reply(site.name, {key: sums.cpu() for key, sums in placed.compute(site).items()})
            for site in sites
        ]

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        """Raise `RejectedError` for a real site's reply that has the layout but cannot be true."""

    def rows_counted(self, sizes: SideSizes) -> int | None:
        """Return how many of a site's rows an item that `counts_rows` is about, if known."""
        return sizes.get("training")

    def payload(self) -> Iterable[Tensor]:
        """Return the arguments that count as the method's traffic."""
        return tensors_in(self)


def item_of(key: str, items: Mapping[str, Item]) -> Item | None:
    """Return the item that a tensor's key belongs to, if it is one of these."""
    return items.get(key) or items.get(key.partition("/")[0])


def under(item: Item, tensors: Mapping[str, Tensor]) -> Tensors:
    """Return an item's tensors, by the details that were given to `Item.key`."""
    start = item.key("")
    return {key.removeprefix(start): t for key, t in tensors.items() if key.startswith(start)}


def names_under(item: Item, names: Mapping[tuple[str, ...], int]) -> NameCounts:
    """Return an item's counts by name, without the item's own name in front."""
    return Counter({path[1:]: count for path, count in names.items() if path[0] == item.name})


def sparse_counts(cells: NDArray[Any], counts: NDArray[Any], length: int) -> Tensor:
    """Return a vector of this length that is zero except at these cells, in the form to send."""
    indices, values = torch.from_numpy(cells)[None], torch.from_numpy(counts)
    return torch.sparse_coo_tensor(indices, values, (length,), check_invariants=False)


def counted_cells(vector: Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the cells in rising order and the counts of a `sparse_counts`, or of a sum of them."""
    sparse = vector.to_sparse().coalesce()
    return sparse.indices()[0].numpy(), sparse.values().numpy()


def listed_values(tensor: Tensor) -> Tensor:
    """Return a tensor's values, without the zeros that a sparse one leaves out."""
    return tensor._values() if tensor.is_sparse else tensor


def size(tensors: Iterable[Tensor]) -> int:
    """Return a payload's bytes, without any transport's framing."""
    total = 0
    for tensor in tensors:
        if tensor.is_sparse:
            total += tensor._indices().nbytes + tensor._values().nbytes
        else:
            total += tensor.nbytes
    return total


def finite(tensors: Iterable[Tensor]) -> bool:
    """Return whether there is no NaN or infinity. Values whose sum overflows count as infinite."""
    floats = (tensor for tensor in tensors if tensor.is_floating_point())
    return all(math.isfinite(listed_values(tensor).sum()) for tensor in floats)
