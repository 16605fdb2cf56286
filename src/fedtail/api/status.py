"""`fedtail deploy status`: a deployment's sites, their approvals, and its runs. No torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedtail.api.site_keys import stored_plan
from fedtail.deployment import records
from fedtail.deployment.history import PastRun, past_runs
from fedtail.deployment.hosting import admissions
from fedtail.deployment.hosting.scaffold import ROSTER_FILE, App
from fedtail.deployment.plan import Plan, shortened
from fedtail.errors import listing
from fedtail.report.tables.table import Table
from fedtail.store import run_folder
from fedtail.store.revocations import revocations

Event = dict[str, Any]


def deployment_status(folder: Path) -> Iterator[str | Table]:
    """Yield the sentences and tables that say where a deployment stands."""
    app = App.read(folder)
    plan, runs = stored_plan(app), past_runs(folder)
    if runs and (runs[-1].folder / ROSTER_FILE).exists() and runs[-1].status is None:
        # An evaluation has a plan of its own, for which the server waits.
        plan = Plan.read(runs[-1].folder / ROSTER_FILE)
    is_serving = bool(runs) and run_folder.is_locked(runs[-1].folder)
    events = _events(runs[-1].folder) if runs else []
    yield _plan_sentence(plan)
    yield _sites_table(folder, app, plan, _last(events, "connected"), is_serving)
    if is_serving:
        yield f"The server is running {runs[-1].folder}. {_progress(events)}"
    else:
        yield "The server is not running."
    rows = [_run_row(run, is_serving and run is runs[-1]) for run in runs if run.holds_data]
    if rows:
        yield Table("runs", "Runs", ["Folder", "State", "Holds the data of"], rows, names=3)


def _plan_sentence(plan: Plan | None) -> str:
    if plan is None:
        return "There is no plan yet. The server writes it when it starts."
    if plan.lacking_keys:
        return f"The plan waits for the keys of {listing(plan.lacking_keys)}."
    level = "totals, under masks" if plan.is_masked else "by site, without masks"
    work = "an evaluation" if plan.models else plan.config.method
    return f"The plan is {plan.digest}: {work}, with disclosure {level}."


def _sites_table(
    folder: Path, app: App, plan: Plan | None, seen: Event | None, is_serving: bool
) -> Table:
    """Return each site's key, connection and approval. `seen` is the server's last news of them."""
    admitted = [key.site for key in admissions.admitted(folder)]
    pinned = {} if seen is None else seen.get("plans", {})
    rows = []
    for site in app.options.sites:
        is_connected = is_serving and seen is not None and site in seen["here"]
        approval = "not known until it connects"
        if site in pinned:
            approval = _approval(pinned[site], plan)
        key = "admitted" if site in admitted else "not admitted"
        rows.append([site, key, "yes" if is_connected else "no", approval])
    note = "An approval is the one that the site stated when it last connected."
    return Table("sites", "Sites", ["Site", "Key", "Connected", "Approval"], rows, [note], names=4)


def _approval(pinned: str | None, plan: Plan | None) -> str:
    if pinned is None:
        return "no plan"
    if plan is not None and pinned == plan.digest:
        return "this plan"
    return f"another plan, {shortened(pinned)}"


def _progress(events: list[Event]) -> str:
    step = _last(events, "reached", "exchanged", "connected")
    if step is None or step["event"] == "connected":
        return "It waits for its sites, or is agreeing with them on the data."
    if step["event"] == "reached":
        return f"It has finished round {step['round']}."
    return f"It has finished exchange {step['exchanges']}."


def _run_row(run: PastRun, is_serving: bool) -> list[str]:
    if run.status is None:
        state = "moved or deleted"
    elif is_serving:
        state = "running"
    elif run.status in (run_folder.RUNNING, run_folder.INTERRUPTED):
        state = f"stopped on {run.day}, and can resume"
    else:
        state = f"{run.status} on {run.day}"
    revoked = revocations(run.folder)
    sites = [f"{site} (revoked)" if site in revoked else site for site in run.sites]
    return [str(run.folder), state, listing(sites, len(sites))]


def _events(folder: Path) -> list[Event]:
    """Return the events that the server has logged whole."""
    path = folder / records.EVENTS
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def _last(events: list[Event], *kinds: str) -> Event | None:
    return next((event for event in reversed(events) if event["event"] in kinds), None)
