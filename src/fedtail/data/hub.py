"""Benchmark data sets by name, from Hugging Face."""

from pathlib import Path

from fedtail.errors import FedtailError

#: Each name's repository, and the folder in it that holds the Parquet files.
HUB_SETS = {
    "cifar10": ("uoft-cs/cifar10", "plain_text"),
    "cifar100": ("uoft-cs/cifar100", "cifar100"),
    "fashion-mnist": ("zalando-datasets/fashion_mnist", "fashion_mnist"),
}


def download(name: str) -> Path:
    """The folder with a data set's files. The hub's client draws the progress bar and caches them.

    A complete earlier download is used without asking the network.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, folder = HUB_SETS[name]
    paths = []
    for side in ("train", "test"):
        file = f"{folder}/{side}-00000-of-00001.parquet"
        found = try_to_load_from_cache(repository, file, repo_type="dataset")
        if not isinstance(found, str):
            try:
                found = hf_hub_download(repository, file, repo_type="dataset")
            except Exception as error:  # The client raises its HTTP library's own errors.
                reason = (str(error).strip() or type(error).__name__).splitlines()[0]
                raise FedtailError(
                    f"Could not download {name} from Hugging Face ({repository}): {reason}\n"
                    "Pass a local copy instead, with --data FOLDER. It can hold Parquet files in "
                    "the Hugging Face layout, IDX files, or an official CIFAR archive."
                ) from None
        paths.append(Path(found))
    return paths[0].parent
