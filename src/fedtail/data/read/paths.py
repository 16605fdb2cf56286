"""Telling what a file, a folder or a name holds, and reading it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedtail.data import names
from fedtail.data.cache import recalled, remembered
from fedtail.data.dataset import SIDE_NAMES, Dataset
from fedtail.data.join import at_site, join, on_side
from fedtail.data.read.arrays import read_npz
from fedtail.data.read.benchmark_sets.cifar import find_cifar, read_cifar
from fedtail.data.read.benchmark_sets.digits import read_digits
from fedtail.data.read.benchmark_sets.idx import find_idx, read_idx
from fedtail.data.read.benchmark_sets.ptbxl import find_ptbxl, read_ptbxl
from fedtail.data.read.hub import download, is_hub_name
from fedtail.data.read.images.folders import folder_album
from fedtail.data.read.images.labelled import LabelledImages
from fedtail.data.read.images.listed import listed_album
from fedtail.data.read.images.parquet import image_column, parquet_album
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.reader import read_cells, read_tables
from fedtail.data.read.tables.roles import Roles, take_roles
from fedtail.data.read.user_files import IMAGE_SUFFIXES, TABLE_SUFFIXES, UserFile, files_in
from fedtail.errors import FedtailError, listing

_DOCUMENTS = ("readme", "license", "licence")


def read_named(source: str, wanted: Reading) -> Dataset:
    found = find(source, wanted)
    if isinstance(found, LabelledImages):
        found = found.read(wanted)
    elif not isinstance(found, Dataset):
        found = _tables(found, wanted, Path(source).is_dir())
    like = wanted.like
    if like is not None and (found.kind, found.inputs.shape[1:]) != (like.kind, like.shape):
        raise FedtailError(
            f"{source} holds {found.kind}s of shape {found.inputs.shape[1:]}, where {like.kind}s "
            f"of shape {like.shape} are needed."
        )
    return found


def find(source: str, wanted: Reading) -> Dataset | LabelledImages | list[UserFile]:
    """A data set with a fixed form, images that are yet to be decoded, or table files."""
    options, path = wanted.options, Path(source)

    def without_columns(*flags: str) -> None:
        for flag in flags if wanted.like is None else ():
            if getattr(options, flag[2:].replace("-", "_")) is not None:
                raise FedtailError(f"{source} has no columns for {flag} to name. Leave it out.")

    if source == "digits":
        without_columns("--label", "--client-column")
        return read_digits()
    if not path.is_absolute() and is_hub_name(source):
        files = download(source)
    elif folder := find_ptbxl(path):
        without_columns("--label")
        return read_ptbxl(folder, options.client_column)
    elif idx := find_idx(path):
        without_columns("--label", "--client-column")
        return read_idx(idx)
    elif cifar := find_cifar(path):
        without_columns("--label", "--client-column")
        return read_cifar(cifar)
    elif path.suffix.lower() == ".npz":
        without_columns("--label", "--client-column")
        return join(
            [on_side(own, side) for side, own in read_npz(path, wanted).items()], wanted.exact
        )
    else:
        files = files_in(path)

    images = [file for file in files if file.suffix in IMAGE_SUFFIXES]
    tables = [f for f in files if f.suffix in TABLE_SUFFIXES and f.stem.lower() not in _DOCUMENTS]
    parquet = [file for file in tables if file.suffix == ".parquet" and file.archive is None]
    if parquet and image_column(parquet[0].path):
        return parquet_album(parquet, wanted)
    # A folder of tables may have a plot beside them, and a folder of images a list of them.
    if len(images) > len(tables) and (wanted.like is None or wanted.like.kind == "image"):
        if tables and options.label is not None and wanted.like is None:
            raise FedtailError(
                f"{source} holds images, whose folders give their classes. To take them from a "
                f"table instead, pass that file: --data {tables[0].path}"
            )
        without_columns("--label", "--client-column")
        return folder_album(images, [f for f in files if f.suffix not in IMAGE_SUFFIXES], wanted)
    if not tables:
        raise FedtailError(
            f"Cannot tell what {path} holds. fedtail reads CSV, TSV, xlsx and Parquet tables, "
            "folders or zips of tables or images, .npz arrays, IDX files, CIFAR's archives and "
            "PTB-XL's folder."
        )
    return tables


def table_roles(files: Sequence[UserFile], wanted: Reading) -> dict[str, Roles]:
    """Each file's rows, by the name that it has as a client or a side."""
    stems = [str(file.name.parent / file.stem) for file in files]
    if len({file.name.parent for file in files}) == 1:
        stems = [file.stem for file in files]
    elif len({file.stem for file in files}) == 1:
        stems = [str(file.name.parent) for file in files]
    if len(set(map(names.key, stems))) < len(stems):
        raise FedtailError(f"Two of these files have one name: {listing(files)}. Remove a copy.")
    pairs = zip(stems, files, strict=True)
    return {stem: take_roles(read_cells(file, wanted), wanted) for stem, file in pairs}


def _tables(files: Sequence[UserFile], wanted: Reading, in_folder: bool) -> Dataset:
    identity = ["tables", [file.digest() for file in files], wanted.identity(), in_folder]
    if wanted.cached and (known := recalled(identity)):
        return known
    tables = table_roles(files, wanted)
    if len(files) == 1 and (album := listed_album(tables[min(tables)], files[0], wanted)):
        return album.read(wanted)
    read = partial(joined_tables, tables, wanted, in_folder)
    return remembered(identity, read) if wanted.cached else read()


def joined_tables(tables: dict[str, Roles], wanted: Reading, in_folder: bool = False) -> Dataset:
    """Tables that are named for sides are those sides. Otherwise each is a client."""
    sides = {name: SIDE_NAMES.get(names.key(Path(name).name).partition("-")[0]) for name in tables}
    if len(tables) > 1 and None in sides.values() and any(sides.values()):
        raise FedtailError(
            f"The files {listing(tables)} mix clients and sides. Move the test file out, and give "
            "it as --test-data."
        )
    # A lone file's name counts only in a folder: `--data test.csv` is just data.
    sided = (len(tables) > 1 or in_folder) and None not in sides.values()
    training = [name for name in tables if not (sided and sides[name])] or list(tables)
    read, notices = read_tables(tables, wanted, training)
    parts = []
    for name, own in read.items():
        if len(tables) > 1 or sided:
            own = replace(own, notices=[f"{name}: {text}" for text in own.notices])
            own = on_side(own, sides[name] or 0) if sided else own
            site = str(Path(name).parent) if sided else name
            own = at_site(own, site) if own.owners is None and site != "." else own
        parts.append(own)
    whole = join(parts, wanted.exact)
    return replace(whole, notices=[*notices, *whole.notices])
