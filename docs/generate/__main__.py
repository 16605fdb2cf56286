"""Write docs/reference from the code: `python docs/generate`. With `--check`, only compare."""

import argparse
import sys
from pathlib import Path

import commands_page
import files_page
import methods_page
import options_page
import python_page
import statistics_page

FOLDER = Path(__file__).parents[1] / "reference"
PAGES = {
    "commands.md": commands_page.blocks,
    "options.md": options_page.blocks,
    "methods.md": methods_page.blocks,
    "statistics.md": statistics_page.blocks,
    "files.md": files_page.blocks,
    "python.md": python_page.blocks,
}
NOTE = "<!-- Written by `python docs/generate`. Edit the code that it describes, not this page. -->"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a page is out of date")
    checks_only = parser.parse_args().check
    stale = []
    for name, blocks in PAGES.items():
        path = FOLDER / name
        text = "\n\n".join([NOTE, *filter(None, blocks())]) + "\n"
        if not checks_only:
            FOLDER.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8", newline="\n")
        elif not path.is_file() or path.read_text(encoding="utf-8") != text:
            stale.append(name)
    if stale:
        sys.exit(f"Out of date in docs/reference: {', '.join(stale)}. Run: python docs/generate")


main()
