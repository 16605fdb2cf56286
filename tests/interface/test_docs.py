"""The docs name only links, files, commands and options that exist, and stay short."""

import re
import shlex
import subprocess
import sys

import pytest
import typer.main
from manual import DOCS, HAND_WRITTEN, ROOT, blocks_of, prose_of

from fedtail.cli.app import app
from fedtail.config.layers import read_options
from fedtail.config.options import dotted, is_part_option, section_of
from fedtail.config.schema import SECTIONS, options_of
from fedtail.errors import FedtailError
from fedtail.methods.method import compose
from fedtail.methods.registry import BUILT_IN
from fedtail.serving.predictor import Predictor

PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md")), *sorted(ROOT.glob("benchmarks/*.md"))]
MOST_WORDS = 14_000
#: Flags of the benchmarks' scripts and of other programs are not checked on these pages.
WITH_OTHER_FLAGS = set(ROOT.glob("benchmarks/*.md"))
FLOWER_S_FLAGS = {"--run-config", "--node-config"}
#: A name such as `model.onnx` is a file, and not an option.
FILE_ENDINGS = {"csv", "json", "md", "npz", "onnx", "py", "safetensors", "toml", "txt"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda p: p.relative_to(ROOT).as_posix())


def test_the_reference_is_current():
    check = [sys.executable, DOCS / "generate", "--check"]
    done = subprocess.run(check, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_hand_written_pages_stay_short():
    words = {page.name: len(page.read_text(encoding="utf-8").split()) for page in HAND_WRITTEN}
    assert sum(words.values()) <= MOST_WORDS, words


def anchors(page):
    """The anchors that GitHub gives a page's headings. The site's build checks its own."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_repository_s_files_that_are_named_exist():
    sources = [
        path for top in ("src", "tests", "benchmarks") for path in ROOT.glob(f"{top}/**/*.py")
    ]
    mention = re.compile(r"(?<![\w/])(?:docs|benchmarks|tests)/[\w/-]+\.(?:md|py|png)\b")
    missing = {
        (path.name, name)
        for path in (*PAGES, *sources)
        for name in mention.findall(path.read_text(encoding="utf-8"))
        if not (ROOT / name).exists()
    }
    assert missing == set()


def flags_of(command):
    """A command's own flags, and those of all commands under it."""
    flags = {"--help"}
    for parameter in command.params:
        flags.update(parameter.opts, parameter.secondary_opts)
    return flags.union(*map(flags_of, getattr(command, "commands", {}).values()))


def is_unknown_option(name):
    """Whether a name such as `data.sheet` or `crepa.beta` is not an option."""
    try:
        key = dotted(name)
    except FedtailError:
        return True
    if is_part_option(key) and section_of(key) in BUILT_IN:
        return key.rpartition(".")[2] not in options_of(BUILT_IN[section_of(key)])
    return False


def is_unknown_method(text):
    """Whether a method cannot be built. A reader's own part, or a placeholder, is let through."""
    if ":" in text or not text[0].islower():
        return False
    try:
        compose(text)
    except FedtailError:
        return True
    return False


def mistakes_in(words):
    """Yield what does not exist in a command's words. With no command, any one's flags count."""
    command = typer.main.get_command(app)
    while words and words[0].isalpha() and words[0].islower() and hasattr(command, "commands"):
        if words[0] not in command.commands:
            yield words[0]
            return
        command, words = command.commands[words[0]], words[1:]
    known = flags_of(command) | FLOWER_S_FLAGS
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--") and word.partition("=")[0] not in known:
            yield word
        name = following.partition("=")[0]
        if word == "--set" and name.islower() and is_unknown_option(name):
            yield following
        if word == "--method" and following and is_unknown_method(following):
            yield following


def mistakes_on(page):
    for block in blocks_of(page):
        lines = block.text.replace("\\\n", " ")
        if block.language in ("sh", "ini", "text"):
            for arguments in re.findall(r"(?:^|&& |bin/)fedtail ([^&\n]+)", lines, re.MULTILINE):
                yield from mistakes_in(shlex.split(arguments, comments=True))
    for span in re.findall(r"`([^`]+)`", prose_of(page)):
        option = re.fullmatch(r"([\w-]+)\.(\w+)(=.*)?", span)
        if span.startswith(("fedtail ", "deploy ")):
            yield from mistakes_in(shlex.split(span.removeprefix("fedtail ")))
        elif span.startswith("--") and page not in WITH_OTHER_FLAGS:
            yield from mistakes_in(shlex.split(span))
        elif option and option[1] in {*SECTIONS, *BUILT_IN} and option[2] not in FILE_ENDINGS:
            is_of_a_loaded_model = option[1] == "model" and hasattr(Predictor, option[2])
            if not is_of_a_loaded_model and is_unknown_option(f"{option[1]}.{option[2]}"):
                yield span


@each_page
def test_commands_flags_and_options_exist(page):
    assert list(mistakes_on(page)) == []


@pytest.mark.parametrize("page", HAND_WRITTEN, ids=lambda page: page.name)
def test_config_files_name_only_options_that_exist(page, tmp_path):
    """A TOML block that is not a config file must be marked as not run."""
    for block in blocks_of(page):
        if block.language == "toml" and not block.is_skipped:
            (tmp_path / "shown.toml").write_text(block.text, encoding="utf-8")
            assert read_options(tmp_path / "shown.toml", {}).stated


def test_a_wrong_command_flag_option_or_method_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "<!-- not run: it is wrong -->\n"
        "```sh\nfedtail predict run new.csv \\\n  --folds 5\nfedtail deploy start\n```\n"
        "`--folds 5`, `--fold 5`, `data.sheet`, `data.sheets`, "
        "`--set crepa.bet=1`, `--method fedav`"
    )
    wrong = ["--folds", "start", "--fold", "data.sheets", "crepa.bet=1", "fedav"]
    assert list(mistakes_on(page)) == wrong
