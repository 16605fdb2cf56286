"""The ServerApp and the ClientApp."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import Context, Message

from fedtail.config.deployment_options import ServerOptions, SiteOptions, read_site
from fedtail.config.schema import validated
from fedtail.deployment.identity import WHO, WORK, identify
from fedtail.errors import FedtailError
from fedtail.flower.link import GridLink, unwrapped, wrapped

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp


def server_app(config: str | Path) -> "ServerApp":
    """The server of the run that a fedtail config describes.

    Flower's run config gives `out` (an absolute folder), `sites` (a JSON list of names), `timeout`
    (seconds) and `min-sites` (0 for more than half).
    """
    from flwr.serverapp import Grid, ServerApp

    app = ServerApp()

    @app.main()
    def _(grid: Grid, context: Context) -> None:
        from fedtail.api.deploy import run_server

        given = context.run_config
        if not (folder := Path(str(given["out"]))).is_absolute():
            raise FedtailError(f"`out` must be an absolute path on the server, and is {folder}.")
        options = {
            "sites": json.loads(str(given["sites"])),
            "timeout": given["timeout"],
            "min_sites": given["min-sites"] or None,
        }
        run_server(
            Path(config), validated(ServerOptions, options, "deploy"), GridLink(grid), folder
        )

    return app


def client_app() -> "ClientApp":
    """A site. Its SuperNode names the site's file: `--node-config 'site="north.toml"'`."""
    from flwr.clientapp import ClientApp

    app = ClientApp()

    @app.query(WHO)
    def _(message: Message, context: Context) -> Message:
        return Message(wrapped(identify(_site(context), unwrapped(message))), reply_to=message)

    @app.query(WORK)
    def _(message: Message, context: Context) -> Message:
        from fedtail.deployment.site import handle

        return Message(wrapped(handle(_site(context), unwrapped(message))), reply_to=message)

    return app


def _site(context: Context) -> SiteOptions:
    if "site" not in context.node_config:
        raise FedtailError("""Start this SuperNode with --node-config 'site="FILE.toml"'.""")
    return read_site(Path(str(context.node_config["site"])))
