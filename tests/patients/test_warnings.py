"""Notices reach Python users as warnings, in their spelling, and stored ones quote no cell."""

import warnings

import pytest

import fedtail
from fedtail.api.python_warnings import PythonWarnings
from fedtail.config.spelling import in_python
from fedtail.deployment.records import log_event
from fedtail.events import Notice, NoticeKind, full_texts, texts


@pytest.mark.parametrize(
    ("typed", "spelled"),
    [
        ("If so, add --group-column x.", 'If so, add group_column="x".'),
        ("To score them, add --folds 5.", "To score them, add folds=5."),
        ("Add --ignore 'blood. type', or", 'Add ignore="blood. type", or'),
        ("""add --ignore 'it'"'"'s'.""", 'add ignore="it\'s".'),
        ("add --set data.missing=a=-1.5, and", 'add set={"data.missing": "a=-1.5"}, and'),
        (r"add --set 'data.map=a\:b:1=2' for", r'add set={"data.map": "a\\:b:1=2"} for'),
        ("add --set data.header=true.", 'add set={"data.header": True}.'),
        ("Try --method direct, or fewer --rounds.", 'Try method="direct", or fewer `rounds`.'),
        ("such as --model org/net-v1.5.", 'such as model="org/net-v1.5".'),
        ("For risks, use --calibrated.", "For risks, use calibrated=True."),
        ("Otherwise --ignore them.", "Otherwise `ignore` them."),
        ("Use --validation and wait.", "Use `validation` and wait."),
        ("The column '--folds' and --unheard-of 3", "The column '--folds' and --unheard-of 3"),
    ],
)
def test_flags_become_keywords(typed, spelled):
    assert in_python(typed) == spelled


def test_the_estimator_takes_a_run_s_keywords_as_options():
    spelled = in_python("Add --folds 5. Try --method direct.", as_options=True)
    assert spelled == 'Add options={"folds": 5}. Try method="direct".'


def test_each_doubt_is_one_warning_at_the_caller_s_line():
    passed_on = []
    monitor = PythonWarnings(passed_on.append)
    routine = Notice("Read 5 rows.", NoticeKind.ROUTINE)
    doubt = Notice("Warning: 1 odd cell. Add --ignore a.", with_cells="'Ann\x1b' is odd.")
    with warnings.catch_warnings(record=True, action="always") as raised:
        for event in (routine, doubt, doubt, Notice(doubt.text)):
            monitor(event)
    assert [(w.category, str(w.message), w.filename) for w in raised] == [
        (fedtail.FedtailWarning, "'Ann?' is odd.", __file__)
    ]
    assert monitor.notices == ['Warning: 1 odd cell. Add ignore="a".']
    assert passed_on == [routine]


def test_a_notice_keeps_its_cells_out_of_all_that_is_stored(tmp_path):
    notice = Notice("1 odd cell.", with_cells="'Ann' is odd.").prefixed("north: ")
    assert texts([notice]) == ["north: 1 odd cell."]
    assert full_texts([notice]) == ["north: 'Ann' is odd."]
    log_event(tmp_path, notice)
    assert "Ann" not in "".join([repr(notice), *(path.read_text() for path in tmp_path.iterdir())])
