"""Printing lines of text. This imports little, so that commands without a model start quickly."""

from collections.abc import Iterable

from rich.console import Console

from fedtail.report.formats.plain_text import plain


def say(text: str, style: str = "", stderr: bool = False) -> None:
    Console(stderr=stderr).print(plain(text, style), soft_wrap=True)


def notices(texts: Iterable[str]) -> None:
    for text in texts:
        say(text, "yellow", stderr=True)
