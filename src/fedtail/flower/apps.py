"""The ServerApp and the ClientApp, for a federation that runs Flower's own programs.

`deploy init --no-secure` without `--address` writes only the app, the plan and the sites' files.
Have each site approve the plan, start each `flower-supernode` with
`--node-config 'site="north.toml"'`, and submit with `flwr run deployment/app`. `--run-config` can
change `timeout`, `min-sites` and `out`, which must be an absolute path. Each request then takes
seconds longer than under `deploy server`, and there are further risks:

- Whoever can reach the SuperLink's port can run any code at the server and at every SuperNode, with
  or without node authentication. A site's file binds only fedtail's app.
- `flower-superlink --database` also stores every site's messages on the server's disk.
- A node can claim the name of a site that is away. A second node with a site's name is reported,
  and is used only if the first stops answering.
- Flower reports usage and installs packages unless `FLWR_TELEMETRY_ENABLED=0`,
  `FLWR_DISABLE_UPDATE_CHECK=1` and `FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1` are set.
  fedtail's own commands set them.

To move such a deployment to `deploy server`, run `deploy init OLD/app/fedtail_app/config.toml` with
`--address`, `--no-secure` and the same sites. Each site copies `server`, `key` and `authority` from
its new file into its old one, and approves the new plan. Then `deploy server --out OLD/run` resumes
the run.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import Context, Message

from fedtail.config.deployment_options import ServerOptions, SiteOptions, read_site
from fedtail.deployment.hosting.environment import require_flower
from fedtail.deployment.hosting.grid_link import GridLink, unwrapped, wrapped
from fedtail.deployment.identity import WHO, WORK, identify
from fedtail.errors import FedtailError

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp


def server_app(config: str | Path) -> "ServerApp":
    """Return the server of the run that a fedtail config describes.

    Flower's run config gives `out` (an absolute folder), `sites` (a JSON list of names), `timeout`
    (seconds) and `min-sites` (0 for more than half), and perhaps `size-ratio` and `wait-for-all`.
    """
    from flwr.serverapp import Grid, ServerApp

    app = ServerApp()

    @app.main()
    def _(grid: Grid, context: Context) -> None:
        from fedtail.api.deploy import run_server

        given = context.run_config
        folder = Path(str(given["out"]))
        if not folder.is_absolute():
            raise FedtailError(f"`out` must be an absolute path on the server, and is {folder}.")
        require_flower()
        from fedtail.deployment.hosting.internals import hasten_pulls

        hasten_pulls()
        run_server(Path(config), ServerOptions.from_run_config(given), GridLink(grid), folder)

    return app


def client_app() -> "ClientApp":
    """Return a site. Its SuperNode names the site's file: `--node-config 'site="north.toml"'`."""
    from flwr.clientapp import ClientApp

    app = ClientApp()

    @app.query(WHO)
    def _(message: Message, context: Context) -> Message:
        reply = identify(_site(context), unwrapped(message))
        return Message(wrapped(reply), reply_to=message)

    @app.query(WORK)
    def _(message: Message, context: Context) -> Message:
        from fedtail.deployment.at_site.responder import Responder

        reply = Responder().handle(_site(context), unwrapped(message))
        return Message(wrapped(reply), reply_to=message)

    return app


def _site(context: Context) -> SiteOptions:
    """Return the options in the site file that this SuperNode was started with."""
    if "site" not in context.node_config:
        raise FedtailError("""Start this SuperNode with --node-config 'site="FILE.toml"'.""")
    return read_site(Path(str(context.node_config["site"])))
