"""What a column's name says of whether its cells identify people."""

import re

_PERSON = r"(patient|patienten|paciente|pat|pt|subject|subj|sub|person|participant|member|donor)"
_NUMBER = r"(id|ids|identifier|uid|uuid|guid|nbr|no|nr|num|number|nummer|key|ref|hash|#)"
_PATIENT_ID = re.compile(
    rf"(.* )?({_PERSON} ?{_NUMBER}|(patient|person|participant) ?code|mrn|ssn|usubjid|pseudonym"
    rf"|(nhs|medical ?record|social ?security) ?{_NUMBER})( hash| hashed| anon)?"
    rf"|{_NUMBER} ?(of )?{_PERSON}"
)
_PERSONAL = re.compile(
    r"(.* )?((first|last|given|family|middle|maiden|full|sur|fore|nick|vor|nach|patient|patients"
    r"|person|participant|mother|father|spouse|guardian|kin) ?name|name of patient|initials"
    r"|(home|street|postal|mailing|patient|e ?mail) ?address|(phone|telephone|mobile) ?(number|no))"
)
#: These are ordinary categories too, such as a kind of contact or a subject at school.
_PERHAPS_A_PATIENT = re.compile(r"patient|subject|person|participant|pid|name")
_PERHAPS_PERSONAL = re.compile(
    r"(.* )?(address|street|e ?mail|phone|telephone|tel|mobile|fax|contact|next of kin)( ?\d)?"
)
#: What many patients share: places, staff, equipment and codes.
_SHARED = re.compile(
    r"\b(clinic|hospital|site|cent(er|re)|facility|practice|ward|unit|department|dept|lab|region"
    r"|state|county|country|city|district|zip|post(al|code)?|doctor|dr|gp|physician|provider"
    r"|surgeon|clinician|consultant|nurse|caregiver|staff|reader|rater|operator|device|scanner"
    r"|machine|batch|drug|medication|diagnosis|diag|icd|procedure|product|item|type|source"
    r"|category|class|year|month)s?( ?(id|no|code|name))?\b"
)


def _words(name: str) -> str:
    """Return a column's name in lower case, with one space between its words."""
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.replace("'", ""))
    return " ".join(re.findall(r"[^\W_]+|#", apart.casefold()))


def names_patient_id(name: str) -> bool:
    """Return whether a column is named as a patient's id is, such as `PatientID` or `mrn`."""
    return bool(_PATIENT_ID.fullmatch(_words(name)))


def names_a_person(name: str, has_many_values: bool) -> bool:
    """Return whether a column is named as a person's id or name is."""
    words = _words(name)
    if has_many_values and _PERHAPS_A_PATIENT.fullmatch(words):
        return True
    return names_patient_id(name) or bool(_PERSONAL.fullmatch(words))


def names_a_contact(name: str) -> bool:
    """Return whether a column may hold addresses or telephone numbers, by its name."""
    return bool(_PERHAPS_PERSONAL.fullmatch(_words(name)))


def names_what_patients_share(name: str) -> bool:
    """Return whether a column is named for a clinic, a doctor, a drug or the like."""
    return bool(_SHARED.search(_words(name))) and not names_patient_id(name)
