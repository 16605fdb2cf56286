"""The arithmetic and the keys of secure sums, against the RFCs and a second implementation."""

import hashlib
import hmac
import math
import struct
from collections import Counter
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from fedtail.errors import FedtailError, RefusalError
from fedtail.privacy.fixed_point import WORD, Layout, Slot, UnsummableError
from fedtail.privacy.key_roster import KeyRoster, public_text
from fedtail.privacy.keystream import random_words
from fedtail.privacy.name_tables import NameTable, extent
from fedtail.privacy.sessions import Member, Session, derived_key

#: The first two are Alice's and Bob's in RFC 7748, section 6.1.
SESSION_KEYS = {
    "a": "77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a",
    "b": "5dab087e624a8a4b79e17f8b83800ee66f3bb1292618b6fd1c2f8b27ff88e0eb",
    "ü": "03" * 32,
}
#: The first is that of test 1 in RFC 8032, section 7.1.
IDENTITIES = {
    "a": "9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60",
    "b": "02" * 32,
    "ü": "03" * 32,
}


def cohort(names=tuple(IDENTITIES)):
    """Members with fixed keys, and their offers."""
    identities = {
        n: Ed25519PrivateKey.from_private_bytes(bytes.fromhex(IDENTITIES[n])) for n in names
    }
    roster = KeyRoster({name: public_text(key) for name, key in identities.items()})
    keys = {n: X25519PrivateKey.from_private_bytes(bytes.fromhex(SESSION_KEYS[n])) for n in names}
    members = [Member(name, keys[name], roster, "terms") for name in names]
    return members, [member.offer(identities[member.name]) for member in members]


def masked_total(layout, values_by_site, counters=(0, 0, 0)):
    members, offers = cohort()
    total = np.zeros(layout.length, WORD)
    for member, values, counter in zip(members, values_by_site, counters, strict=True):
        vector = layout.encode(values, 3)
        Session(member, offers).mask(vector, layout, counter, "request")
        layout.add(total, vector)
    return layout.decode(total, 3)


def test_the_primitives_give_the_rfcs_values():
    assert random_words(bytes(32), 4).tobytes().hex() == (
        "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"
    )
    assert derived_key(b"\x0b" * 22, bytes(range(13)), bytes(range(0xF0, 0xFA))).hex() == (
        "3cb25f25faacd57a90434f64d0362f2a2d2d0a90cf1a5a4c5db02d56ecc4c5bf"
    )
    members, offers = cohort()
    assert offers[0].key == "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"
    assert Session(members[0], offers)._secrets["b"].hex() == (
        "4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"
    )
    assert members[0].roster.keys["a"] == (
        "d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a"
    )


def chacha_block(key):
    """The first eight words of ChaCha20's stream, by the description in RFC 8439."""
    start = [*struct.unpack("<12I", b"expand 32-byte k" + key), 0, 0, 0, 0]
    x = list(start)
    columns = [(i, i + 4, i + 8, i + 12) for i in range(4)]
    diagonals = [(i, (i + 1) % 4 + 4, (i + 2) % 4 + 8, (i + 3) % 4 + 12) for i in range(4)]
    for a, b, c, d in (columns + diagonals) * 10:
        for into, added, mixed, turn in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            x[into] = (x[into] + x[added]) % 2**32
            x[mixed] ^= x[into]
            x[mixed] = (x[mixed] << turn | x[mixed] >> (32 - turn)) % 2**32
    summed = [(first + last) % 2**32 for first, last in zip(start, x, strict=True)]
    return struct.unpack("<8Q", struct.pack("<16I", *summed))


def test_a_frozen_transcript_is_what_the_protocol_s_description_gives():
    def prefixed(*texts):
        return b"".join(struct.pack(">I", len(t.encode())) + t.encode() for t in texts)

    members, offers = cohort()
    session_id = hashlib.sha256(prefixed(*(t for o in offers for t in (o.site, o.key)))).digest()
    expected = [round(1.5 * 2**32), round(-0.25 * 2**32), 1]
    for peer, sign in ((members[0], -1), (members[2], 1)):
        secret = members[1].key.exchange(peer.key.public_key())
        info = prefixed("7", *sorted(["b", peer.name]), "request")
        key = hmac.digest(hmac.digest(session_id, secret, "sha256"), info + b"\1", "sha256")
        masks = chacha_block(key)
        expected = [(word + sign * masks[at]) % 2**64 for at, word in enumerate(expected)]

    layout = Layout([Slot(0, "k", (2,))])
    vector = layout.encode({(0, "k"): np.array([1.5, -0.25])}, 3)
    Session(members[1], offers).mask(vector, layout, 7, "request")
    assert vector.tolist() == expected
    assert vector.tobytes().hex() == "bb36d7f3dc06385349d4a84016f35680ea062a47b0292cad"


@given(
    st.lists(st.floats(-3e8, 3e8), min_size=3, max_size=3),
    st.lists(st.floats(-1e90, 1e90), min_size=3, max_size=3),
)
def test_masks_cancel_in_both_rings(narrow, wide):
    layout = Layout([Slot.wide(0, "wide", ()), Slot(0, "narrow", ())])
    pairs = zip(narrow, wide, strict=True)
    found = masked_total(
        layout, [{(0, "narrow"): np.array(n), (0, "wide"): np.array(w)} for n, w in pairs]
    )
    assert found[0, "narrow"] == pytest.approx(math.fsum(narrow), rel=1e-15, abs=3 * 2**-33)
    exact = float(sum(map(Fraction, wide)))
    assert found[0, "wide"] == pytest.approx(exact, rel=1e-15, abs=3 * 2**-193)


def test_the_check_word_catches_a_site_with_other_masks():
    assert masked_total(Layout([Slot(0, "k", ())]), [{}] * 3, counters=(0, 0, 1)) is None


@pytest.mark.parametrize(
    ("value", "reason"),
    [(np.nan, "NaN"), (np.inf, "NaN"), (2**28, "too large"), (-(2**28), "too large")],
)
def test_a_value_that_a_total_cannot_hold_is_refused_by_name(value, reason):
    layout = Layout([Slot(0, "moments", (1,))])
    with pytest.raises(UnsummableError, match=f"moments.*{reason}"):
        layout.encode({(0, "moments"): np.array([value], float)}, 4)
    layout.encode({(0, "moments"): np.array([2.0**28 - 1])}, 4)


def test_a_sum_past_the_stated_size_is_refused_before_it_is_made():
    with pytest.raises(FedtailError, match="confusion"):
        Layout([Slot(0, "confusion counts/test", (10_000, 10_000))])


def test_a_site_checks_every_offer():
    members, offers = cohort()
    stranger = X25519PrivateKey.generate()
    swapped = replace(offers[1], key=stranger.public_key().public_bytes_raw().hex())
    cases = [
        (members[0], [offers[0], swapped, offers[2]], "not signed by that site"),
        (replace(members[0], terms="others"), offers, "not signed by that site"),
        (replace(members[0], key=stranger), offers, "session that it has left"),
        (members[0], offers[:2], "every site of its roster"),
        (members[0], [*offers[:2], offers[1]], "every site of its roster"),
        (cohort("ab")[0][0], cohort("ab")[1], "needs 3 sites"),
    ]
    for member, given_offers, reason in cases:
        with pytest.raises(RefusalError, match=reason):
            Session(member, given_offers)


PATHS = st.lists(st.text(max_size=40), min_size=1, max_size=3).map(tuple)
COUNTS = st.dictionaries(PATHS, st.integers(1, 2**50), max_size=30).map(Counter)


@given(st.lists(COUNTS, min_size=3, max_size=3))
def test_masked_tables_of_names_give_the_summed_counts(by_site):
    by_site[1] += by_site[0]
    table = NameTable.holding(sum(map(extent, by_site)), "salt")
    layout = Layout([Slot(0, "k", (table.cells,), table.words, bits=None)])
    cells = masked_total(layout, [{(0, "k"): table.filled(counts)} for counts in by_site])
    assert table.read(cells[0, "k"]) == sum(by_site, Counter())


def test_thousands_of_names_are_read_and_an_overfull_table_is_not_misread():
    counts = Counter({("class", str(number)): number + 1 for number in range(3000)})
    table = NameTable.holding(extent(counts), "salt")
    assert table.read(table.filled(counts)) == counts
    small = replace(table, cells_in_row=100)
    assert small.read(small.filled(counts)) is None
