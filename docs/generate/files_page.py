"""files.md: the formats that fedtail reads and writes."""

from collections.abc import Iterator
from pathlib import Path

from fields import key_table, option_table
from markup import inline, prose, table
from source import comments, docstring
from topics import topic

from fedtail.config.declared import DeclaredColumn, DeclaredImages, DeclaredSchema
from fedtail.config.deployment_options import SiteOptions
from fedtail.data import limits
from fedtail.deployment.at_site.ledger import Charge
from fedtail.store import run_folder
from fedtail.store.model_file import ModelMetadata
from fedtail.store.summary import Summary


def blocks() -> Iterator[str]:
    yield "# Files"
    yield "The formats that fedtail reads come first, and then those that it writes."
    for title in ("Tables", "Labels", "Free text", "Images", "Arrays and other sources"):
        yield from topic(title)
    rows = [(f"{getattr(limits, name):,}", inline(text)) for name, text in comments(limits).items()]
    yield from topic("Size limits", table(["Limit", "On"], rows))
    for title in ("The cache", "Data checks", "Patients and splits", "The server's own samples"):
        yield from topic(title)
    yield from topic(
        "Schema file",
        option_table(DeclaredSchema, "Key"),
        option_table(DeclaredColumn, "Key of a column"),
        option_table(DeclaredImages, "Key of `images`"),
    )

    rows = [
        (f"`{Path(getattr(run_folder, name)).as_posix()}`", inline(text))
        for name, text in comments(run_folder).items()
    ]
    yield from topic("Run folder", table(["File or folder", "Contents"], rows))
    yield from topic("Run summary", key_table(Summary))
    yield from topic("Model file", key_table(ModelMetadata))
    yield from topic("ONNX")
    yield from topic("Reports")

    yield "## Site file"
    yield prose(docstring(SiteOptions))
    yield option_table(SiteOptions, "Key")
    yield from topic("Ledger", "Each entry of its `runs` has these keys:", key_table(Charge))
    yield from topic("Deployment files")
    yield from topic("Earlier releases")
