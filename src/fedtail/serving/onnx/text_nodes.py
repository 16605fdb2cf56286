"""The graph's nodes for text: from cells to codes, and from an answer to its class's name."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from fedtail.data import names

ML_DOMAIN = "ai.onnx.ml"
#: In the syntax of RE2: any white space, and the same with the characters that cannot be seen.
_SPACE = r"[\s\pZ]+"
_PADDING = r"[\s\pZ\x00\x{200b}\x{feff}]*"


def take_text(onnx: Any, model: Any, codes: str, cells: str, vocabulary: Sequence[str]) -> None:
    """Replace the input of `codes` with one of text. A text that is not listed has the code 0.

    A cell that is not listed as written may be another spelling, as `YES ` is of `yes` and `3.0` of
    `3`. Each bit of that code comes from one pattern, for all the texts whose codes have the bit.
    """
    node, types = onnx.helper.make_node, onnx.TensorProto
    given = model.graph.input[-1]
    given.name = cells
    given.type.tensor_type.elem_type = types.STRING

    def constant(name: str, value: int) -> Any:
        return node("Constant", [], [name], value_int=value)

    exact = {"keys_strings": vocabulary, "values_int64s": range(1, len(vocabulary) + 1)}
    nodes = [node("LabelEncoder", [cells], ["exact_code"], domain=ML_DOMAIN, **exact)]
    nodes.append(constant("no_code", 0))
    plain = {code: text for code, text in enumerate(vocabulary, 1) if names.key(text) == text}
    so_far = "no_code"
    for bit in range(max(plain).bit_length()):
        texts = [text for code, text in plain.items() if code >> bit & 1]
        if not texts:
            continue
        pattern = f"(?i){_PADDING}(?:{'|'.join(map(_spellings, texts))}){_PADDING}"
        nodes += [
            node("RegexFullMatch", [cells], [f"has_bit_{bit}"], pattern=pattern),
            constant(f"bit_{bit}", 1 << bit),
            node("Add", [so_far, f"bit_{bit}"], [f"with_bit_{bit}"]),
            node("Where", [f"has_bit_{bit}", f"with_bit_{bit}", so_far], [f"code_to_bit_{bit}"]),
        ]
        so_far = f"code_to_bit_{bit}"
    nodes += [
        constant("last_code", len(vocabulary)),
        node("Min", [so_far, "last_code"], ["spelled_code"]),
        node("Greater", ["exact_code", "no_code"], ["is_exact"]),
        node("Where", ["is_exact", "exact_code", "spelled_code"], [codes]),
    ]
    for added in reversed(nodes):
        model.graph.node.insert(0, added)


def give_class_names(onnx: Any, model: Any, answer: str, name: str, classes: Sequence[str]) -> None:
    """Replace the output `answer`, which is a label, with the output `name`."""
    lookup = {"keys_int64s": range(len(classes)), "values_strings": classes}
    model.graph.node.append(
        onnx.helper.make_node("LabelEncoder", [answer], [name], domain=ML_DOMAIN, **lookup)
    )
    as_text = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.STRING, ["sample"])
    model.graph.output[1].CopyFrom(as_text)


def _spellings(plain: str) -> str:
    """Return a pattern for the texts whose `names.key` is this one, apart from letter case."""
    pattern = "".join(map(_written_forms, re.findall("ss|.", plain)))
    ending = ""
    if re.fullmatch(r"-?\d+", plain):
        ending = "(?:[.,]00?)?"
    if plain[-1:].isalnum():
        ending += r"\.?"
    return pattern + ending


def _written_forms(letter: str) -> str:
    """Return a pattern for a space, for `ss`, or for a letter with its accent joined or apart."""
    if letter == " ":
        return _SPACE
    other = "ß" if letter == "ss" else unicodedata.normalize("NFD", letter)
    if other == letter:
        return _literal(letter)
    return f"(?:{_literal(letter)}|{_literal(other)})"


def _literal(word: str) -> str:
    return "".join(letter if letter.isalnum() else rf"\x{{{ord(letter):x}}}" for letter in word)
