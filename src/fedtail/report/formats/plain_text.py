"""Users' text on a terminal."""

from rich.text import Text


def plain(text: str, style: str = "") -> Text:
    """Return text that is shown as it is: no markup, and no control codes for the terminal."""
    letters = (letter if letter.isprintable() or letter == "\n" else "?" for letter in text)
    return Text("".join(letters), style)
