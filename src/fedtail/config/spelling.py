"""Advice in Python's spelling. Messages are written for the command line, and translated here."""

import json
import re
import shlex

from fedtail.config.options import SHORT

#: The flags that take no value, and those of a saved model, which is loaded with keywords too.
_SWITCHES = ("secure", "adapters", "select", "calibrated", "trust_code")
_OF_MODELS = ("class_mix", "sensitivity", "specificity", "threshold", "coverage")
_OF_RUNS = (*SHORT, "preset", "method", "seed", "seeds", "select", "out", "set")

#: One word as a shell reads it, without the punctuation of the sentence around it.
_WORD = r"""(?:'[^']*'|"[^"]*"|[^\s'"\\])+?(?=[.,;:]?(?:\s|$))"""
#: A flag is followed by its value only where advice introduces it, as in "add --folds 5".
_ADVICE = re.compile(
    r"(?P<verb>\b(?:[Aa]dd|[Tt]ry|[Gg]ive|[Uu]se|[Pp]ass|as) )?"
    r"(?<![^\s(])--(?P<flag>[a-z]+(?:-[a-z]+)*)"
)
_VALUE = re.compile(rf" (?!(?:and|or|to|for|with|instead)\b)(?P<word>{_WORD})")


def in_python(text: str, as_options: bool = False) -> str:
    """Return a message with keywords in place of flags: `folds=5` for `--folds 5`.

    The estimator takes a run's keywords `as_options`: `options={"folds": 5}`.
    """
    pieces = []
    position = 0
    while advice := _ADVICE.search(text, position):
        name = advice["flag"].replace("-", "_")
        pieces.append(text[position : advice.start("flag") - len("--")])
        position = advice.end()
        value = _VALUE.match(text, position)
        if name not in (*_OF_RUNS, *_OF_MODELS, *_SWITCHES):
            pieces.append(f"--{advice['flag']}")
        elif name in _SWITCHES:
            pieces.append(_keyword(name, "True", as_options))
        elif value and (advice["verb"] or name == "set"):
            (word,) = shlex.split(value["word"])
            pieces.append(_keyword(name, _value_of(name, word), as_options))
            position = value.end()
        else:
            pieces.append(f"`{name}`")
    return "".join(pieces) + text[position:]


def _value_of(name: str, word: str) -> str:
    """Return the Python expression for a flag's value."""
    if name != "set":
        return _literal(word)
    option, _, value = word.partition("=")
    return f"{{{_literal(option)}: {_literal(value)}}}"


def _literal(word: str) -> str:
    if word in ("true", "false"):
        return word.title()
    if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d*[1-9])?", word):
        return word
    return json.dumps(word, ensure_ascii=False)


def _keyword(name: str, value: str, as_options: bool) -> str:
    if as_options and name != "method" and name in _OF_RUNS:
        return f'options={{"{name}": {value}}}'
    return f"{name}={value}"
