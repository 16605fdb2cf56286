"""Telling what a file, a folder or a name holds, and reading it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedtail.data import names
from fedtail.data.cache import recalled, remembered
from fedtail.data.dataset import SIDE_NAMES, TRAIN, Dataset
from fedtail.data.join import at_site, join, on_side
from fedtail.data.read.arrays import read_npz
from fedtail.data.read.benchmark_sets.cifar import find_cifar, read_cifar
from fedtail.data.read.benchmark_sets.digits import read_digits
from fedtail.data.read.benchmark_sets.idx import find_idx, read_idx
from fedtail.data.read.benchmark_sets.ptbxl import find_ptbxl, read_ptbxl
from fedtail.data.read.hub import download, is_hub_name
from fedtail.data.read.hub_splits import HELD_OUT_NAMES, in_known_splits
from fedtail.data.read.images.decode import LabelledImages
from fedtail.data.read.images.folders import images_in_folders
from fedtail.data.read.images.listed import images_in_table
from fedtail.data.read.images.parquet import image_column, images_in_parquet
from fedtail.data.read.mixed_inputs import images_to_join, with_images
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.cells import read_each
from fedtail.data.read.tables.mending import refuse_mends
from fedtail.data.read.tables.reader import check_table_mends, read_cells, read_tables
from fedtail.data.read.tables.roles import Roles, take_roles
from fedtail.data.read.user_files import OTHER_TABLE_SUFFIXES, TABLE_SUFFIXES, UserFile, files_in
from fedtail.errors import FedtailError, listing

_DOCUMENTS = ("readme", "license", "licence")


def read_named(source: str, reading: Reading) -> Dataset:
    """Return the data set at a path or under a name."""
    found = find(source, reading)
    if isinstance(found, Dataset):
        dataset = found
    elif isinstance(found, LabelledImages):
        dataset = found.read(reading)
    else:
        dataset = _read_table_files(found, reading, Path(source).is_dir())
    form = reading.form
    if form is not None and (dataset.kind, dataset.inputs.shape[1:]) != (form.kind, form.shape):
        raise FedtailError(
            f"{source} holds {dataset.kind}s of shape {dataset.inputs.shape[1:]}, where "
            f"{form.kind}s of shape {form.shape} are needed."
        )
    return replace(dataset, is_benchmark=_is_benchmark(source, isinstance(found, Dataset)))


def _is_benchmark(source: str, has_fixed_form: bool) -> bool:
    """Return whether data comes from the hub, or in the files of a known benchmark.

    Anyone can write an `.npz` file, so it counts only under a name such as `dermamnist.npz`.
    """
    path = Path(source)
    if path.suffix.lower() == ".npz":
        return "mnist" in path.stem.lower()
    return has_fixed_form or (not path.is_absolute() and is_hub_name(source))


def find(source: str, reading: Reading) -> Dataset | LabelledImages | list[UserFile]:
    """Return a data set with a fixed form, images that are yet to be decoded, or table files."""
    path = Path(source)
    if source == "digits":
        _refuse_column_flags(source, reading)
        return read_digits()
    if not path.is_absolute() and is_hub_name(source):
        return _images_or_tables(source, download(source), reading)
    if ptbxl_folder := find_ptbxl(path):
        if reading.form is None:
            refuse_mends(reading.options, source)
        return read_ptbxl(ptbxl_folder, reading)
    if idx_files := find_idx(path):
        _refuse_column_flags(source, reading)
        return read_idx(idx_files)
    if cifar_files := find_cifar(path):
        _refuse_column_flags(source, reading)
        return read_cifar(cifar_files)
    if path.suffix.lower() == ".npz":
        _refuse_column_flags(source, reading)
        parts = [on_side(part, side) for side, part in read_npz(path, reading).items()]
        return join(parts, reading.exact, reading.unlisted)
    return _images_or_tables(source, files_in(path), reading)


def _refuse_column_flags(source: str, reading: Reading) -> None:
    """Refuse flags that name columns, for training data that has none."""
    if reading.form is not None:
        return
    refuse_mends(reading.options, source)
    if reading.options.label is not None:
        raise FedtailError(f"{source} has no columns for --label to name. Leave it out.")
    if reading.options.client_column is not None:
        raise FedtailError(f"{source} has no columns for --client-column to name. Leave it out.")


def _images_or_tables(
    source: str, files: Sequence[UserFile], reading: Reading
) -> LabelledImages | list[UserFile]:
    """Return the images that some files hold, or else the tables among them."""
    images = [file for file in files if file.is_image]
    others = [file for file in files if not file.is_image]
    _refuse_wfdb(source, others)
    tables = _tables_among(others)
    parquet = [file for file in tables if file.suffix == ".parquet" and file.archive is None]
    if parquet and image_column(parquet[0].path):
        return images_in_parquet(parquet, reading)
    if reading.each_alone and reading.form is not None and reading.form.kind == "image":
        # The options decide, since how many images there are must not.
        are_listed = tables and reading.options.label is not None
        return tables if are_listed else images_in_folders(images, others, reading)
    # A folder of tables may have a plot beside them, and a folder of images a list of them.
    if len(images) > len(tables) and (reading.form is None or reading.form.kind == "image"):
        if tables and reading.options.label is not None and reading.form is None:
            if len(tables) == 1 and tables[0].archive is None:
                return tables
            raise FedtailError(
                f"{source} holds images, whose folders give their classes. To take them from a "
                f"table instead, pass that file: --data {tables[0].path}"
            )
        _refuse_column_flags(source, reading)
        return images_in_folders(images, others, reading)
    if not tables:
        raise FedtailError(
            f"Cannot tell what {Path(source)} holds. fedtail reads tables "
            f"({listing(TABLE_SUFFIXES + OTHER_TABLE_SUFFIXES, 30)}), folders or zips of tables or "
            "images, .npz arrays, IDX files, CIFAR's archives and PTB-XL's folder."
        )
    return tables


def _refuse_wfdb(source: str, files: Sequence[UserFile]) -> None:
    """Refuse WFDB records, whose binary `.dat` files would otherwise be taken for tables."""
    headers = {file.name.with_suffix("") for file in files if file.suffix == ".hea"}
    for file in files:
        has_header = file.name.with_suffix("") in headers or file.path.with_suffix(".hea").exists()
        if file.suffix in (".dat", ".mat", ".hea") and has_header:
            raise FedtailError(
                f"{source} holds WFDB records, which have no classes that fedtail can read. Load "
                "them with wfdb.rdsamp, and save an .npz file with x as (sample, channel, time) "
                "and the classes as y."
            )


def _tables_among(files: Sequence[UserFile]) -> list[UserFile]:
    """Return the files that hold tables, less any in a rarer format that copy another."""
    files = [file for file in files if file.stem.lower() not in _DOCUMENTS]
    usual = {file.name.parent / file.stem for file in files if file.suffix in TABLE_SUFFIXES}
    return [
        file
        for file in files
        if file.suffix in TABLE_SUFFIXES
        or (file.suffix in OTHER_TABLE_SUFFIXES and file.name.parent / file.stem not in usual)
    ]


def table_roles(files: Sequence[UserFile], reading: Reading) -> dict[str, Roles]:
    """Return each file's rows, by the name that it has as a client or a side."""
    stems = [str(file.name.parent / file.stem) for file in files]
    if len({file.name.parent for file in files}) == 1:
        stems = [file.stem for file in files]
    elif len({file.stem for file in files}) == 1:
        stems = [str(file.name.parent) for file in files]
    if len(set(map(names.key, stems))) < len(stems):
        raise FedtailError(f"Two of these files have one name: {listing(files)}. Remove a copy.")
    by_stem = dict(zip(stems, files, strict=True))

    def read(stem: str) -> Roles:
        site = reading.site or (_site_of(stem) if len(files) > 1 else None)
        return take_roles(read_cells(by_stem[stem], reading), replace(reading, site=site))

    return dict(zip(stems, read_each(stems, read), strict=True))


def side_named(name: str) -> int | None:
    """Return the side that a table's name stands for, if any."""
    return (SIDE_NAMES | HELD_OUT_NAMES).get(names.key(Path(name).name).partition("-")[0])


def _site_of(name: str) -> str | None:
    """Return the site of one of several tables: its name, or its folder's if that is a side's."""
    if side_named(name) is None:
        return name
    return None if Path(name).parent == Path() else str(Path(name).parent)


def joined_tables(tables: dict[str, Roles], reading: Reading, in_folder: bool = False) -> Dataset:
    """Return one data set. Tables that are named for sides are those sides, and others clients."""
    sides = {name: side for name in tables if (side := side_named(name)) is not None}
    several = len(tables) > 1
    all_named = len(sides) == len(tables)
    held_out = [name for name, side in sides.items() if side != TRAIN]
    if held_out and not all_named:
        raise FedtailError(
            f"The files {listing(tables)} are named partly for sites and partly for held-out data. "
            "Move the test file out of the folder, and give it as --test-data."
        )
    # A lone file's name counts only in a folder: `--data test.csv` is just data.
    by_side = all_named and (several or in_folder)
    training = [name for name in tables if name not in held_out] or list(tables)
    datasets, notices = read_tables(tables, reading, training)

    parts = []
    for name, part in datasets.items():
        if by_side:
            part = _as_one_of_several(on_side(part, sides[name]), name, site=str(Path(name).parent))
        elif several:
            part = _as_one_of_several(part, name, site=name)
        parts.append(part)
    whole = join(parts, reading.exact, reading.unlisted)
    return replace(whole, notices=[*notices, *whole.notices])


def _as_one_of_several(part: Dataset, name: str, site: str) -> Dataset:
    """Return a table's samples at their site, with notices that say which table they are on."""
    notices = [notice.prefixed(f"{name}: ") for notice in part.notices]
    part = replace(part, notices=notices)
    if part.owners is None and site != ".":
        return at_site(part, site)
    return part


def _read_table_files(files: Sequence[UserFile], reading: Reading, in_folder: bool) -> Dataset:
    """Return the rows of some tables, or the images that a lone table lists."""
    identity = ["tables", [file.digest() for file in files], reading.identity(), in_folder]
    known = recalled(identity) if reading.cached else None
    if known is not None:
        return known
    files, notices = in_known_splits(files, reading)
    tables = table_roles(files, reading)
    listed = images_to_join(tables, dict(zip(tables, files, strict=True)), reading)
    mixed = with_images(tables, listed, reading) if listed else None
    if mixed is not None:
        # The images have cache entries of their own, which go by their files.
        dataset = joined_tables(mixed, reading, in_folder)
        return replace(dataset, notices=[*notices, *dataset.notices])
    if len(files) == 1:
        (table,) = tables.values()
        images = images_in_table(table, files[0], reading)
        if images is not None:
            if reading.form is None:
                check_table_mends(tables, reading)
            return images.read(reading)

    def read() -> Dataset:
        dataset = joined_tables(tables, reading, in_folder)
        return replace(dataset, notices=[*notices, *dataset.notices])

    return remembered(identity, read) if reading.cached else read()
