"""What a deployment needs of its machine. It imports none of the `flower` extra's packages."""

import socket
from importlib.metadata import PackageNotFoundError, version

from fedtail.errors import FedtailError, missing_extra

HOST = "127.0.0.1"
#: The files in a folder of certificates.
AUTHORITY, CERTIFICATE, SERVER_KEY = "authority.crt", "server.crt", "server.key"
#: Flower reports usage, looks for updates and installs packages unless it is told not to.
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
#: The release whose private code fedtail has been tested with. `pyproject.toml` pins it.
_TESTED_FLOWER = "1.42"


def require_flower() -> None:
    """Raise unless the tested release of Flower is installed."""
    try:
        installed = version("flwr")
    except PackageNotFoundError:
        raise missing_extra("A deployment", "flower", "flwr") from None
    if not installed.startswith(f"{_TESTED_FLOWER}."):
        raise FedtailError(
            f"A deployment needs Flower {_TESTED_FLOWER}, and {installed} is installed. "
            f'Run: pip install "flwr=={_TESTED_FLOWER}.*"'
        )


def free_port() -> int:
    """Return a port on the loopback address that nothing is using now."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])
