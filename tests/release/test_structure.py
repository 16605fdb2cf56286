"""The layout that docs/architecture.md describes."""

import ast
import re
from pathlib import Path

import fedtail
from fedtail.methods.registry import BUILT_IN
from fedtail.methods.syntax import parse

ROOT = Path(fedtail.__file__).parent
MODULES = [path for path in ROOT.rglob("*.py") if not path.name.startswith("__")]
#: Parts' names that are also plain words, where they are used as such.
PLAIN_WORDS = {
    ("cli/deploy_commands.py", "local"),
    ("cli/flags.py", "local"),
    ("data/split/census.py", "pooled"),
    ("direct/learner.py", "direct"),
    ("direct/private.py", "direct"),
    ("logistic/comparator.py", "logistic"),
    ("runs/cluster.py", "local"),
}


def parts_named_in(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            try:
                yield from (name for name, _ in parse(node.value) if name in BUILT_IN)
            except fedtail.FedtailError:
                continue
        if isinstance(node, ast.ImportFrom):
            yield from (name for name, part in BUILT_IN.items() if part.__module__ == node.module)


def test_no_code_outside_methods_and_the_migration_names_a_part():
    named = {
        (path.relative_to(ROOT).as_posix(), name)
        for path in MODULES
        if not path.is_relative_to(ROOT / "methods") and path.name != "migrate.py"
        for name in parts_named_in(path)
    }
    assert named - PLAIN_WORDS == set()


def test_only_the_migration_names_a_release_or_what_a_format_number_means():
    naming = re.compile(
        r"release[ _-]?[12]\b|(earlier|older|later|first|last|next) releases?\b(?! is charged)"
        r"|format[ _-]?(=|==|>|<)? ?\d|FORMAT = \d|\[.format.\] *(<|>|==|= \d)"
        r"|(data|model|options)\.rules",
        re.IGNORECASE,
    )
    sources = [*ROOT.rglob("*.py"), *ROOT.rglob("*.toml"), *ROOT.rglob("*.jinja")]
    found = {path.name for path in sources if naming.search(path.read_text(encoding="utf-8"))}
    assert found == {"migrate.py"}
