"""`fedtail deploy`."""

import signal
from typing import Annotated, Any

import typer

from fedtail.cli.flags import ConfigFile, resumable, with_shared_flags

app = typer.Typer(no_args_is_help=True, help="Train across real sites, on Flower.")

Timeout = Annotated[
    str | None, typer.Option(metavar="SECONDS", help="How long to wait for sites' answers; 600.")
]
MinSites = Annotated[
    str | None, typer.Option(metavar="N", help="Answers that a round needs; over half by default.")
]


@app.command()
@with_shared_flags
def init(
    options: dict[str, Any],
    config: ConfigFile = None,
    site: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A site, once for each. Or give --data."),
    ] = None,
    timeout: Timeout = None,
    min_sites: MinSites = None,
) -> None:
    """Write a Flower app, and a configuration for each site."""
    from fedtail.api import deploy
    from fedtail.cli import output

    server_options = {"sites": site, "timeout": timeout, "min_sites": min_sites}
    for path in deploy.init(config, options, server_options):
        output.say(f"Wrote {path}")
    output.say("Give each site its file, to fill in `data`. docs/deployment.md has the next steps.")


@app.command()
@with_shared_flags
def local(
    options: dict[str, Any],
    config: ConfigFile = None,
    timeout: Timeout = None,
    min_sites: MinSites = None,
) -> None:
    """Rehearse on this machine, with a real SuperLink and a SuperNode for each client."""
    from fedtail.api import deploy
    from fedtail.cli import output

    # Flower's programs must be stopped however this one is asked to end.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    server_options = {"timeout": timeout, "min_sites": min_sites}
    with resumable():
        output.result(deploy.rehearse(config, options, server_options))
