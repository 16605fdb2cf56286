"""A deployment in the working folder, whose server and sites are the real commands."""

from pathlib import Path

from programs import Programs
from sites import TABLE
from support import COMMAND, command

from fedtail.deployment.hosting.environment import HOST, free_port

PATIENCE = 600


class Consortium:
    """Its sites have their rows of the table and admitted keys. Leaving the block ends all."""

    def __init__(self, names, *flags, host=HOST):
        self.names = names
        self.address = f"{host}:{free_port()}"
        self.programs = Programs()
        sites = [word for name in names for word in ("--site", name)]
        steps = [["init", *sites, "--address", self.address, "--label", "diagnosis", *flags]]
        for name in names:
            steps.append(["key", f"deployment/sites/{name}.toml"])
            steps.append(["admit", f"deployment/sites/{name}.pub"])
        for step in steps:
            code, _, errors = command("deploy", *step)
            assert code == 0, errors
        for name in names:
            own = TABLE[TABLE["site"] == name].drop(columns="site")
            own.to_csv(f"deployment/sites/{name}.csv", index=False)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.programs.__exit__(*details)

    def start_server(self, program=COMMAND):
        return self.programs.start("server", *program, "deploy", "server")

    def start_site(self, name, program=COMMAND):
        file = f"deployment/sites/{name}.toml"
        return self.programs.start(name, *program, "deploy", "site", file)


def logged(folder):
    path = Path(folder, "deployment.log")
    return path.read_text(encoding="utf-8") if path.exists() else ""
