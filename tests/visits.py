"""Invented patients who come several times."""

from itertools import product

import numpy as np
import pandas as pd
from sites import NAMES

ROLES = {"label": "diagnosis", "client_column": "site"}
_SYLLABLES = ["ka", "lo", "mi", "ru", "te", "vo", "zu"]


def visits(patients, each, seed=0):
    """Each patient has an id, a name, a site, an age and a diagnosis, and new values each visit."""
    rng = np.random.default_rng(seed)
    names = [f"{(a + b).title()}n {(c + a).title()}x" for a, b, c in product(_SYLLABLES, repeat=3)]
    people = pd.DataFrame(
        {
            "patient_id": [f"ID{number:05}" for number in range(patients)],
            "patient_name": rng.permutation(names)[:patients],
            "site": np.resize(NAMES, patients),
            "age": rng.integers(20, 90, patients),
            "sex": rng.choice(["female", "male"], patients),
            "diagnosis": rng.choice(["well", "asthma", "lupus"], patients, p=[0.7, 0.2, 0.1]),
        }
    )
    table = people.loc[people.index.repeat(each)].reset_index(drop=True)
    table["level"] = (rng.normal(200, 30, len(table)) + 30 * (table["diagnosis"] != "well")).round(
        1
    )
    table["ratio"] = rng.normal(1, 0.2, len(table)).round(3)
    return table
