"""Real site code behind a link in this process, with faults that a test can plant."""

import itertools
from collections import defaultdict
from pathlib import Path

import tomli_w
from support import command, patients

from fedtail import codec
from fedtail.api.approving import Approval
from fedtail.api.deploy import run_server
from fedtail.api.joining import make_key
from fedtail.api.site_keys import admit_keys
from fedtail.config.deployment_options import ServerOptions, read_site
from fedtail.deployment import connected_sites, identity, wire
from fedtail.deployment.at_site.responder import Responder
from fedtail.deployment.hosting.scaffold import App
from fedtail.deployment.plan import Plan
from fedtail.migrate import SITE_FORMAT

#: In the first, patients visit several sites. In the second, each has one.
VISITORS = patients(240)
TABLE = VISITORS.assign(patient_id=VISITORS["site"] + VISITORS["patient_id"])
NAMES = ("north", "south", "zürich")


class DirectLink:
    """`faults[site](subject, work)` gives that site's response; `work()` gives the honest one.

    A reply of None never comes, until the test puts it into `ready`. Sites that are not `warm`
    start afresh for each message, as under a stock SuperNode.
    """

    def __init__(self, files, warm=True):
        self.sites = dict(enumerate(map(Path, files)))
        self.owners, self._warm, self._hosts = {}, warm, defaultdict(Responder)
        self.faults, self.ready, self.asked = {}, {}, []
        #: Each site's name, message and response, as bytes, for all that left a site.
        self.recorded = []
        self._tickets = map(str, itertools.count())

    def nodes(self):
        return list(self.sites)

    def owner(self, node):
        return self.owners.get(node)

    def send(self, node, kind, content, seconds):
        site, self.ticket = read_site(self.sites[node]), next(self._tickets)
        if kind == identity.WHO:
            self.ready[self.ticket] = identity.identify(site, content)
            return self.ticket
        request = codec.loads(content, "")["subject"]
        self.asked.append((request["round"], request["request"], site.name))
        fault = self.faults.get(site.name, lambda request, work: work())
        host = self._hosts[node] if self._warm else Responder()

        def work():
            self.recorded.append((site.name, content, host.handle(site, content)))
            return codec.loads(self.recorded[-1][-1], "")

        reply = fault(request, work)
        if reply is not None:
            self.ready[self.ticket] = codec.dumps(reply) if isinstance(reply, dict) else reply
        return self.ticket

    def receive(self, tickets):
        return {ticket: self.ready.pop(ticket) for ticket in tickets if ticket in self.ready}

    def wait(self, seconds):
        connected_sites.time.sleep(seconds)  # The fixture `patient_clock` replaces this clock.


def deploy(*arguments):
    code, said, errors = command("deploy", *arguments)
    assert code == 0, errors
    return " ".join(said.split())


def consortium(method, *flags, table=TABLE, label="diagnosis"):
    """Write the app with `deploy init`, and give each site its rows. Gives the sites' files.

    They have approved the plan, which has masks only if the flags have `--secure`.
    """
    names = [word for name in NAMES for word in ("--site", name)]
    usual = ["--method", method, "--out", "d", *(["--label", label] if label else [])]
    if "--rounds" not in flags:
        usual += ["--rounds", "4"]
    usual += ["--address", "localhost:1"] if "--secure" in flags else ["--no-secure"]
    deploy("init", *names, *usual, *flags)
    files = approve()
    for file in files:
        site = read_site(file)
        table[table["site"] == site.name].drop(columns="site").to_csv(site.data, index=False)
    return files


def approve(folder="d"):
    """Make and admit any keys that a deployment's plan lacks, and pin it. Gives its files."""
    files, roster = sorted(Path(folder, "sites").glob("*.toml")), Path(folder, "roster.json")
    if Plan.read(roster).lacking_keys:
        admit_keys(Path(folder), [make_key(file)[0] for file in files], None)
    for file in files:
        Approval.of(file, roster).pin()
    return files


def planned(folder="d"):
    """Return the names of the items in a deployment's plan."""
    return [item.name for item in Plan.read(Path(folder, "roster.json")).items]


def withhold(file, *items):
    """Limit a site to its plan's other items."""
    edit(file, allow=[name for name in planned(file.parents[1]) if name not in items])


def as_old_file(file, *allow):
    """Make a site's file one of format 1, which has a list of allowed items and no plan."""
    edit(file, format=1, plan=None, allow=list(allow))


def edit(file, **changes):
    given = {"format": SITE_FORMAT} | read_site(file).model_dump() | changes
    stated = {key: value for key, value in given.items() if value is not None}
    file.write_text(tomli_w.dumps(stated), encoding="utf-8")


def serve(link, out="out", **options):
    options = App.read(Path("d")).options.model_dump(include={"roster", "plan"}) | options
    server = ServerOptions(**{"sites": NAMES, "timeout": 0.01} | options)
    return run_server(Path("d/app/fedtail_app/config.toml"), server, link, Path(out))


def opened(content, statistics):
    """Return the requests in a message that has all its arguments, given the run's statistics."""
    message = wire.decode(wire.Message, content)
    arguments = {wire.argument_name(tensor): tensor for tensor in message.arguments}
    return message.opened({kind.name: kind for kind in statistics}, arguments.__getitem__)


def logged(folder="out"):
    return Path(folder, "deployment.log").read_text(encoding="utf-8")
