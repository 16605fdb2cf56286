"""The invented patients of `fedtail example`.

Every number here is made up. The table looks like an export of hospital admissions, but it
describes no real person or hospital, and says nothing about medicine.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from fedtail import files, seeds
from fedtail.errors import FedtailError

PATIENTS_FILE = "patients.csv"
NEW_PATIENTS_FILE = "new_patients.csv"
PATIENTS = 6000
NEW_PATIENTS = 1000

#: `extra_log_odds` is a hospital's effect on the risk of death, which no column explains.
_HOSPITALS = pd.DataFrame(
    [
        ("central", 0.32, 62, 0.75, 0.0),
        ("north", 0.22, 71, 0.65, 0.2),
        ("south", 0.18, 58, 0.55, 0.3),
        ("east", 0.16, 66, 0.40, -0.3),
        ("west", 0.12, 68, 0.60, -0.1),
    ],
    columns=["name", "share_of_patients", "mean_age", "share_of_emergencies", "extra_log_odds"],
)


def invented_patients(count: int, seed: int = 0) -> pd.DataFrame:
    """Return admissions to five hospitals, each with its outcome after 30 days.

    The hospitals differ in size, case mix and mortality. The measurements are noisy signs of how
    ill a patient is, and laboratory tests are more often missing for patients who look well.
    """
    rng = seeds.generator(seed, "example")
    hospital = _HOSPITALS.sample(count, replace=True, weights="share_of_patients", random_state=rng)
    hospital = hospital.reset_index(drop=True)
    age = rng.normal(hospital["mean_age"], 14).clip(18, 99)
    emergency = rng.random(count) < hospital["share_of_emergencies"]
    diabetes = rng.random(count) < 0.003 * age
    illness = rng.normal(0.7 * emergency - 0.4, 1)
    table = pd.DataFrame(
        {
            "patient_id": [f"P{number:05}" for number in range(1, count + 1)],
            "hospital": hospital["name"],
            "age": age.astype(int),
            "sex": rng.choice(["female", "male"], count),
            "admission": np.where(emergency, "emergency", "planned"),
            "diabetes": np.where(diabetes, "yes", "no"),
            "heart_rate_bpm": rng.normal(84 + 9 * illness, 12).astype(int),
            "systolic_bp_mmhg": rng.normal(110 + 0.3 * age - 7 * illness, 17).astype(int),
            "temperature_c": rng.normal(37.1 + 0.2 * illness, 0.6).round(1),
            "creatinine_mg_dl": rng.lognormal(0.2 * illness + 0.3 * diabetes, 0.3).round(2),
            "lactate_mmol_l": rng.lognormal(0.4 + 0.35 * illness, 0.3).round(1),
        }
    )

    # Both fever and hypothermia raise the risk of death. Blood pressure matters only when low.
    death = -4.6 + 0.045 * (age - 65) + 1.1 * illness + hospital["extra_log_odds"]
    death += 0.8 * (table["temperature_c"] - 37).abs()
    death += 0.06 * (105 - table["systolic_bp_mmhg"]).clip(lower=0)
    # Diabetes raises the risk of readmission more when the kidneys work poorly.
    readmission = -2.8 + 0.03 * (age - 65) + 0.6 * emergency + 0.5 * diabetes
    readmission += (1.0 + 1.0 * diabetes) * np.log(table["creatinine_mg_dl"])
    # The largest of these log-odds after Gumbel noise is a draw from their softmax.
    log_odds = pd.DataFrame({"recovered": 0.0, "readmitted": readmission, "died": death})
    table["outcome"] = (log_odds + rng.gumbel(size=log_odds.shape)).idxmax(axis="columns")

    table.loc[rng.random(count) < 0.04, "creatinine_mg_dl"] = np.nan
    table.loc[rng.random(count) < np.where(illness > 0.5, 0.1, 0.3), "lactate_mmol_l"] = np.nan
    return table


def write_example(folder: Path) -> None:
    """Write the patients to train on, and later patients to predict for, as two CSV files.

    A file that is already there is never replaced. Unless it is the example's own, nothing is
    written and `FedtailError` is raised.
    """
    if folder.exists() and not folder.is_dir():
        raise FedtailError(f"{folder} is a file. Give --out a folder.")
    patients = invented_patients(PATIENTS + NEW_PATIENTS)
    tables = {PATIENTS_FILE: patients[:PATIENTS], NEW_PATIENTS_FILE: patients[PATIENTS:]}
    to_write = {}
    for name, table in tables.items():
        path = folder / name
        content = table.to_csv(index=False).encode()
        if not path.exists():
            to_write[path] = content
        elif path.read_bytes() != content:
            raise FedtailError(
                f"{path} exists and differs from the example's file, so it was left as it is. "
                "Choose another folder with --out."
            )
    files.make_folder(folder)
    for path, content in to_write.items():
        files.write(path, content)
