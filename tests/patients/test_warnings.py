"""Notices reach Python users as warnings, in their spelling, and stored ones quote no cell."""

import warnings

import pytest
from sites import DirectLink, consortium, edit, serve
from support import blobs, command, flags, run, warned

import fedtail
from fedtail.api.planning import one_spec
from fedtail.api.python_warnings import PythonWarnings
from fedtail.config.layers import read_options
from fedtail.config.spelling import in_python
from fedtail.deployment.records import log_event
from fedtail.events import Notice, NoticeKind, full_texts, texts
from fedtail.runs.prepare import split_for, split_notices

FEW = {"n": {"a": 60, "b": 20}, "s": {"a": 40, "b": 9}}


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


class Grumbles(fedtail.Part):
    """Warns in the runs that test on a fold, which train on fewer samples than the whole."""

    slot = "penalty"

    def announce(self, server):
        samples = sum(server.task.sizes.values())
        if samples < 120:
            server.warn(f"Only {samples} samples. Try --rounds 9.")
        return {}


def test_a_warning_of_the_folds_reaches_the_caller_the_summary_and_the_card(reports):
    options = blobs({"n": {"a": 40, "b": 20}, "s": {"a": 40, "b": 20}})
    with pytest.warns(fedtail.FedtailWarning, match=r"In fold 1: Only 60 samples. Try rounds=9\."):
        result = run(**options, method=f"fedavg+{__name__}:Grumbles", rounds=1, folds=2)
    stored = "In fold 1: Only 60 samples. Try --rounds 9. Folds with such a warning: 2 of 2."
    assert result.summary["warnings"] == [stored]
    assert stored in (result.path / "model_card.md").read_text(encoding="utf-8")


def test_the_command_prints_flags_and_raises_no_warning(recwarn):
    options = flags(**blobs(FEW), rounds=1, method="fedavg")
    assert "add --folds 5" in command("run", *options)[2]
    assert not warned(recwarn)


@pytest.mark.parametrize(
    ("options", "is_advised"),
    [
        ({}, True),
        ({"epsilon": 1}, False),
        ({"test_client": "s"}, False),
        ({"audit_every": 1}, False),
    ],
)
def test_folds_are_advised_only_where_they_can_be_added(options, is_advised):
    spec = one_spec(read_options(None, blobs(FEW) | options), "run")
    notices = " ".join(texts(split_notices(spec, split_for(spec))))
    assert "too few test samples" in notices
    assert ("--folds" in notices) == is_advised


@pytest.mark.usefixtures("patient_clock")
def test_folds_are_not_advised_where_a_site_has_a_minimum_count():
    site_files = consortium("fedavg", "--rounds", "1")
    assert "--folds" in " ".join(serve(DirectLink(site_files), "open")["data"]["notices"])
    edit(site_files[0], min_count=2)
    notices = " ".join(serve(DirectLink(site_files))["data"]["notices"])
    assert ("too few test samples" in notices, "--folds" in notices) == (True, False)
