"""From `--data` to the right reader."""

from pathlib import Path

from fedtail.config.schema import Data
from fedtail.data.cifar import find_cifar, read_cifar
from fedtail.data.dataset import Dataset
from fedtail.data.digits import read_digits
from fedtail.data.hub import HUB_SETS, download
from fedtail.data.idx import find_idx, read_idx
from fedtail.data.parquet import find_parquet, read_parquet
from fedtail.data.ptbxl import find_ptbxl, read_ptbxl
from fedtail.data.table import read_table
from fedtail.errors import FedtailError, listing, nearest

NAMED = ("digits", *HUB_SETS)


def locate(source: str) -> str:
    """A data set's name as it is, or an absolute path. Write `./digits` for a folder so named."""
    if source in NAMED:
        return source
    path = Path(source).expanduser()
    if source and path.exists():
        return str(path.resolve())
    if source == "ptb-xl":
        raise FedtailError(
            "PTB-XL is not downloaded for you. Get it from PhysioNet, and pass --data FOLDER."
        )
    match = nearest(source, NAMED)
    hint = f"Did you mean {match!r}?" if match else f"Data sets by name: {listing(NAMED)}."
    raise FedtailError(f"There is no file, folder or data set {source!r}. {hint}")


def located(options: Data) -> Data:
    """The same options with absolute paths, so that they work from any folder."""
    split = options.split_file and str(Path(options.split_file).expanduser().resolve())
    return options.model_copy(update={"source": locate(options.source), "split_file": split})


def reading_options(options: Data) -> tuple[object, ...]:
    """The options that `load` depends on."""
    return options.source, options.label, options.client_column


def load(options: Data) -> Dataset:
    """Read the source that the options name."""
    source, label, client_column = locate(options.source), options.label, options.client_column

    def refuse(flag: str, value: str | None) -> None:
        if value is not None:
            raise FedtailError(f"{options.source} has no columns for {flag} to name. Leave it out.")

    if source == "digits":
        refuse("--label", label)
        refuse("--client-column", client_column)
        return read_digits()
    path = download(source) if source in HUB_SETS else Path(source)
    if path.is_file() and path.suffix.lower() in (".csv", ".txt"):
        return read_table(path, label, client_column)
    if folder := find_ptbxl(path):
        refuse("--label", label)
        return read_ptbxl(folder, client_column)
    if parquet := find_parquet(path):
        refuse("--client-column", client_column)
        return read_parquet(parquet, label)
    idx, cifar = find_idx(path), find_cifar(path)
    if not idx and not cifar:
        raise FedtailError(
            f"Cannot tell what {path} holds. --data takes a CSV file; a folder of train*.parquet "
            "images or of IDX files; an official CIFAR archive; or the unpacked PTB-XL folder."
        )
    refuse("--label", label)
    refuse("--client-column", client_column)
    return read_idx(idx) if idx else read_cifar(cifar)
