"""Ids keep every digit, and the ways to write one id are one id."""

from fedtail.data import names


def test_zeros_in_front_do_not_make_another_id():
    assert len(set(names.id_hashes(["000012", "12", "12.0", "012.00"]))) == 1
    assert len(set(names.id_hashes(["0", "000", "0.0"]))) == 1
    assert len(set(names.id_hashes(["12", "120", "102", "0.12", "P12"]))) == 5
    assert len(set(names.id_hashes(["012", "12"], exact=True))) == 2


def test_an_id_without_zeros_in_front_hashes_as_any_name():
    ids = ["12", "12.0", "P-0012", "Ann  Lee", "0"]
    assert names.id_hashes(ids).tolist() == names.hashes(ids).tolist()


def test_a_whole_number_with_an_exponent_is_its_digits():
    assert [names.key(text) for text in ("1e+05", "1.2345678901e+10")] == ["100000", "12345678901"]
