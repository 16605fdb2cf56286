"""Reading the manual's code blocks, and running them as a reader would.

Every `sh` and `python` block is run. A comment on the line above a block changes that:
`<!-- file: NAME -->` saves the block under that name, and `<!-- not run: REASON -->` skips it.
"""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from support import TESTS, command

ROOT = TESTS.parent
DOCS = ROOT / "docs"
HAND_WRITTEN = sorted(DOCS.glob("*.md"))

BLOCK = re.compile(
    r"^(?: *<!-- (?:file: (?P<file>\S+)|not run: (?P<excuse>[^\n]+)) -->\n+)?"
    r"(?P<indent> *)```(?P<language>\w*)\n(?P<text>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    file: str | None
    is_skipped: bool

    @property
    def commands(self):
        """The words of each shell command."""
        lines = self.text.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def blocks_of(page):
    found = []
    for match in BLOCK.finditer(page.read_text(encoding="utf-8")):
        text = re.sub(rf"(?m)^{match['indent']}", "", match["text"])
        found.append(Block(match["language"], text, match["file"], bool(match["excuse"])))
    return found


def prose_of(page):
    """A page without its code blocks."""
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def save_file(page, name):
    """Write the one file that a page gives under this name."""
    (block,) = (block for block in blocks_of(page) if block.file == name)
    Path(name).write_text(block.text, encoding="utf-8")


def follow(page):
    """Do all that a page says, from the top."""
    variables = {"__name__": "__main__"}
    for block in blocks_of(page):
        if block.file:
            Path(block.file).write_text(block.text, encoding="utf-8")
        elif block.is_skipped:
            continue
        elif block.language == "python":
            exec(compile(block.text, page.name, "exec"), variables)
        elif block.language == "sh":
            for words in block.commands:
                _run(*words)


def _run(program, *arguments):
    if program == "cd":
        os.chdir(*arguments)
    elif program == "fedtail":
        code, _, errors = command(*arguments)
        assert code == 0, f"fedtail {shlex.join(arguments)}\n{errors}"
    else:
        assert program == "pip", f"Mark the block with {program} as <!-- not run: REASON -->."
