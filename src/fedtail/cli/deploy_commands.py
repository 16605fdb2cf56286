"""`fedtail deploy`."""

import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from fedtail.cli.flags import ConfigFile, resumable, with_shared_flags

app = typer.Typer(
    no_args_is_help=True,
    help="""Train across real sites, whose data stays on their own machines.

    Rehearse with `local`. Then the steps are `init` at the server, `key` at
    each site, `admit` at the server, `pin` at each site, and last `server`
    and `site`.
    """,
)

_AT_SERVER, _AT_SITE = "At the server", "At a site"
_REHEARSING = "Rehearsing on this machine"
_USUAL_FOLDER = Path("deployment")

Timeout = Annotated[
    str | None,
    typer.Option(metavar="SECONDS", help="How long to wait for the sites' answers. Default: 600."),
]
MinSites = Annotated[
    str | None,
    typer.Option(
        metavar="N", help="How many sites must answer a round without masks. Default: over half."
    ),
]
SizeRatio = Annotated[
    str | None,
    typer.Option(
        metavar="N",
        help="Refuse a site with over N times the samples of all the others. Default: 1000.",
    ),
]
Listen = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Where to listen, if not on the address's port, as behind a proxy.",
    ),
]
Folder = Annotated[Path, typer.Option(metavar="DIR", help="The folder that deploy init wrote.")]
SiteName = Annotated[str, typer.Argument(metavar="NAME", help="The site's name.")]
SiteFile = Annotated[
    Path,
    typer.Argument(metavar="SITE.toml", help="The site's file, which the server's operator sent."),
]


def _rehearsed_column(meaning: str) -> Any:
    """Return the flag for a column that a rehearsed evaluation reads."""
    text = f"The column {meaning}. Default: as in training."
    return typer.Option(metavar="COLUMN", help=text, rich_help_panel=_REHEARSING)


@app.command(rich_help_panel=_AT_SERVER)
@with_shared_flags
def init(
    options: dict[str, Any],
    config: ConfigFile = None,
    site: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A site's name. Repeat it for each site."),
    ] = None,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where the sites reach the server.")
    ] = None,
    timeout: Timeout = None,
    min_sites: MinSites = None,
    size_ratio: SizeRatio = None,
) -> None:
    """Set up a study: write its plan, the server's certificate, and a file for each site.

    It uses secure aggregation, which needs three sites or more. For example:

        fedtail deploy init --address study.example.org:8443 --label outcome \\
          --site north --site south --site east
    """
    from fedtail.api import deploy
    from fedtail.cli import messages

    server = {"sites": site, "timeout": timeout, "min_sites": min_sites, "size_ratio": size_ratio}
    folder, written = deploy.init(config, options, server, address)
    for path in written:
        messages.say(f"Wrote {path}")
    if address is None:
        messages.say("These files are for Flower's own programs. For deploy server, add --address.")
    else:
        messages.say("Send each site its file, and admit the key that it sends back.")
    _tell_of_plan(folder)


@app.command(rich_help_panel=_AT_SERVER)
def admit(
    keys: Annotated[
        list[Path],
        typer.Argument(metavar="KEY.pub...", help="The public keys that the sites sent."),
    ],
    site: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The site that the key belongs to, if its file does not name one."
        ),
    ] = None,
    folder: Folder = _USUAL_FOLDER,
) -> None:
    """Let sites connect with these public keys, which replace any earlier ones."""
    from fedtail.api import site_keys
    from fedtail.cli import messages

    for name, fingerprint in site_keys.admit_keys(folder, keys, site).items():
        messages.say(f"Admitted {name}. Confirm with the site that its key is {fingerprint}")
    _tell_of_plan(folder)


@app.command(rich_help_panel=_AT_SERVER)
def server(
    folder: Folder = _USUAL_FOLDER,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The folder for the results. Default: `run` inside --folder."
        ),
    ] = None,
    listen: Listen = None,
    timeout: Timeout = None,
    min_sites: MinSites = None,
    size_ratio: SizeRatio = None,
) -> None:
    """Wait for the sites and train. The same command resumes."""
    from fedtail.api import deploy
    from fedtail.cli import output

    _stop_as_on_ctrl_c()
    options = {"timeout": timeout, "min_sites": min_sites, "size_ratio": size_ratio}
    with resumable():
        output.result(deploy.host(folder, out, listen, options))


@app.command(rich_help_panel=_AT_SERVER)
def evaluate(
    model: Annotated[Path, typer.Argument(help="A run's folder, or its model.safetensors.")],
    second_model: Annotated[
        Path | None, typer.Argument(help="A second model, to compare on the same rows.")
    ] = None,
    folder: Folder = _USUAL_FOLDER,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder for the results. Default: a new one."),
    ] = None,
    no_secure: Annotated[
        bool,
        typer.Option(
            "--no-secure",
            help="Turn off secure aggregation, so the server sees each site's own counts.",
        ),
    ] = False,
    listen: Listen = None,
    timeout: Timeout = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Start a site for each one in this data, in place of the real sites.",
            rich_help_panel=_REHEARSING,
        ),
    ] = None,
    label: Annotated[str | None, _rehearsed_column("with the true class")] = None,
    client_column: Annotated[str | None, _rehearsed_column("that names each row's site")] = None,
    group_column: Annotated[str | None, _rehearsed_column("that names each row's patient")] = None,
    trust_code: Annotated[
        bool,
        typer.Option(
            "--trust-code",
            help="Allow importing the Python code that a model names.",
            rich_help_panel=_REHEARSING,
        ),
    ] = False,
) -> None:
    """Score a finished model on the sites' current data, or compare two. Nothing is trained."""
    from fedtail.api import evaluating
    from fedtail.api.evaluation_rehearsal import rehearse
    from fedtail.cli import messages, output
    from fedtail.deployment.pages.evaluation_report import evaluation_finding, main_tables
    from fedtail.errors import FedtailError
    from fedtail.store.run_folder import REPORT

    _stop_as_on_ctrl_c()
    models = [model] if second_model is None else [model, second_model]
    columns = {"label": label, "client_column": client_column, "group_column": group_column}
    reading = {name: column for name, column in columns.items() if column is not None}
    if data is not None:
        found = rehearse(models, data, reading, out, no_secure, timeout, trust_code)
    elif reading or trust_code:
        raise FedtailError(
            "Columns and --trust-code are for a rehearsal, so add --data. Real sites go by the "
            "deployment's options and their own files."
        )
    else:
        found = evaluating.evaluate(models, folder, out, listen, no_secure, timeout)
    output.tables(main_tables(found.summary))
    output.items([evaluation_finding(found.summary)])
    messages.say(f"Report: {found.folder / REPORT}")


@app.command(rich_help_panel=_AT_SERVER)
def add(name: SiteName, folder: Folder = _USUAL_FOLDER) -> None:
    """Add a site to later runs, and write its file."""
    from fedtail.api import deploy
    from fedtail.cli import messages

    messages.say(f"Send {name} its file, {deploy.add_site(folder, name)}, and admit its key.")
    messages.say("A run keeps the sites that it began with, so start a new one with server --out.")
    _tell_of_plan(folder)


@app.command(rich_help_panel=_AT_SERVER)
def revoke(name: SiteName, folder: Folder = _USUAL_FOLDER) -> None:
    """Remove a site from the study at once, and list the runs that used its data."""
    from fedtail.api import site_keys
    from fedtail.cli import messages

    holding = site_keys.revoke_site(folder, name)
    messages.say(f"Revoked {name}. A run that began with it cannot finish without it.")
    if holding:
        messages.say(f"These runs hold {name}'s data, and the cards of their models now say so:")
    for run in holding:
        messages.say(
            f"- {run.folder}" + ("" if run.folder.exists() else " (moved, and not marked)")
        )
    if holding:
        messages.say("Each site of those runs has a copy of their models too.")
    messages.say("Start a new run with server --out.")
    _tell_of_plan(folder)


@app.command(rich_help_panel=_AT_SERVER)
def status(folder: Folder = _USUAL_FOLDER) -> None:
    """Show the sites and their approvals, the progress, and whose data each run used."""
    from fedtail.api.status import deployment_status
    from fedtail.cli import documents

    documents.passages(deployment_status(folder))


@app.command(rich_help_panel=_AT_SITE)
def key(file: SiteFile) -> None:
    """Make the site's private key, and the public key to send to the server's operator."""
    from fedtail.api import joining
    from fedtail.cli import messages

    public, fingerprint = joining.make_key(file)
    messages.say(f"Send {public} to the server's operator, who should see {fingerprint}")


@app.command(rich_help_panel=_AT_SITE)
def pin(
    file: SiteFile,
    roster: Annotated[
        Path,
        typer.Argument(metavar="roster.json", help="The plan, which the server's operator sent."),
    ],
    no_secure: Annotated[
        bool,
        typer.Option(
            "--no-secure",
            help="Accept a plan without secure aggregation. The server then sees this site's sums.",
        ),
    ] = False,
) -> None:
    """Review a run's plan and approve it. The site then takes part under no other plan."""
    from fedtail.api.approving import Approval
    from fedtail.cli import documents, messages

    approval = Approval.of(file, roster)
    documents.document(approval.document)
    messages.notices(approval.warnings())
    approval.check_level(by_site=no_secure)
    if sys.stdin.isatty() and not typer.confirm("Approve this plan?"):
        messages.say("Nothing is approved.")
        raise typer.Exit(1)
    page = approval.pin()
    messages.say(f"Approved the plan. Its hash is {approval.plan.digest}")
    messages.say("Before any run, compare that with every other site, and not through the server.")
    messages.say(f"The plan as a page for your data-protection officer: {page}")


@app.command(rich_help_panel=_AT_SITE)
def check(
    file: SiteFile,
    label: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="The column to predict, if the site's file names none."
        ),
    ] = None,
) -> None:
    """Check the site's data and its connection to the server. No data is sent."""
    from fedtail.api import joining
    from fedtail.cli import messages

    for line in joining.preview(file, label):
        messages.say(line)
    messages.say(joining.try_connection(file))


@app.command(rich_help_panel=_AT_SITE)
def site(file: SiteFile) -> None:
    """Take part in the server's runs until stopped. It reconnects by itself."""
    from fedtail.api import joining

    _stop_as_on_ctrl_c()
    with suppress(KeyboardInterrupt):
        joining.take_part(file)


@app.command(rich_help_panel="On one machine")
@with_shared_flags
def local(
    options: dict[str, Any],
    config: ConfigFile = None,
    timeout: Timeout = None,
    min_sites: MinSites = None,
    size_ratio: SizeRatio = None,
) -> None:
    """Rehearse a deployment, with a real server and a process for each site.

    It takes the flags of `fedtail run`, and uses secure aggregation:

        fedtail deploy local --data patients.csv --label outcome \\
          --client-column hospital
    """
    from fedtail.api import rehearsal
    from fedtail.cli import output

    _stop_as_on_ctrl_c()
    server = {"timeout": timeout, "min_sites": min_sites, "size_ratio": size_ratio}
    with resumable():
        output.result(rehearsal.rehearse(config, options, server))


def _tell_of_plan(folder: Path) -> None:
    """Say what the sites must approve, once the plan has every key that it needs."""
    from fedtail.api import site_keys
    from fedtail.cli import messages
    from fedtail.deployment.hosting.scaffold import ROSTER_FILE, App
    from fedtail.deployment.pages.data_protection import PAGE

    plan = site_keys.stored_plan(App.read(folder))
    if plan is not None and not plan.lacking_keys:
        messages.say(f"Send every site {folder / ROSTER_FILE}, to approve with fedtail deploy pin.")
        messages.say(f"That is the plan {plan.digest}, and {folder / PAGE} has it in words.")


def _stop_as_on_ctrl_c() -> None:
    """Make every request to end this process tidy up, since it has programs or a connection."""
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
