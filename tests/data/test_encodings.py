"""Text files are read alike in every encoding that is told apart without being named."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedtail.data.read.tables.text import _encoding

WESTERN = ["a", "2.5", "é", "Zürich", "µg", "€", "°C", "–", "ß", "“x”", "~{", "+AGE-", "½", ""]
WORDS = [*WESTERN, "日本語", "Москва", "😀"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def tables(words):
    return st.lists(st.tuples(*[st.sampled_from(words)] * 2), min_size=1, max_size=20)


def assert_read_back(body, plain_rows, encoding):
    text = io.StringIO()
    csv.writer(text).writerows([("label", "x"), *[("1", "2")] * plain_rows, *body])
    raw = text.getvalue().encode(encoding)
    assert raw.decode(_encoding(raw)).lstrip("\ufeff") == text.getvalue()


@pytest.mark.parametrize("encoding", UNICODE)
@given(body=tables(WORDS), plain_rows=st.sampled_from([0, 300]))
def test_unicode(encoding, body, plain_rows):
    assert_read_back(body, plain_rows, encoding)


@given(body=tables(WESTERN), plain_rows=st.sampled_from([0, 300]))
def test_windows_1252(body, plain_rows):
    assert_read_back(body, plain_rows, "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_at_the_end_of_a_long_file(encoding):
    assert_read_back([("é", "1")], 100_000, encoding)
