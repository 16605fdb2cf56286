"""`fedtail.FedtailClassifier`: a scikit-learn estimator."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from fedtail.api import planning, training
from fedtail.api.given_options import read_options
from fedtail.api.python_warnings import PythonWarnings
from fedtail.config.spelling import in_python
from fedtail.data import names
from fedtail.data.dataset import Array
from fedtail.data.read.in_memory import GivenSamples
from fedtail.data.targets import target_of
from fedtail.errors import FedtailError, RunStoppedError, listing
from fedtail.events import Monitor
from fedtail.hardware import one_run_at_a_time
from fedtail.runs.execute import execute, fit_only
from fedtail.serving.opening import load
from fedtail.serving.operating_aims import aims_of
from fedtail.serving.predictor import Predictor, input_columns

_USUAL_FOLDS = 5


class InputError(FedtailError, ValueError):
    """Bad input, as both fedtail's callers and scikit-learn's expect it."""


class FedtailClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier that is trained across clients, on all the samples that it is given.

    `method` is as in `fedtail.run`, and `options` holds any other of its keywords, such as
    `{"rounds": 20}`. `class_mix`, `calibrated`, `threshold`, `sensitivity` and `specificity` are as
    in `fedtail.load`.

    `predict_proba` gives risks. As in scikit-learn's threshold classifiers, `predict` need not give
    the class of highest risk: by default it treats all classes as equally important.

    For several labels a sample, `y` has a column of 0 and 1 for each, with NaN for unknown.

    Nothing stays on disk unless `out` names a run folder. That, `calibrated`, `sensitivity` and
    `specificity` need held-out scores, which come from five folds unless `options` gives another
    number of `folds`.

    After `fit`, `model_` is what `fedtail.load` returns, and `notices_` lists what was left out of
    the data or is doubtful in it. Each notice is also raised as a `FedtailWarning`.

    `random_state` is the seed. The estimator passes scikit-learn's `check_estimator`, apart from
    the checks that scikit-learn's own threshold classifiers are excused from.
    """

    def __init__(
        self,
        method: str | None = None,
        *,
        class_mix: str | Mapping[Any, float] | None = None,
        calibrated: bool = False,
        threshold: Mapping[Any, float] | None = None,
        sensitivity: Mapping[Any, float] | None = None,
        specificity: Mapping[Any, float] | None = None,
        options: Mapping[str, Any] | None = None,
        out: str | Path | None = None,
        random_state: Any = 0,
    ) -> None:
        self.method = method
        self.class_mix = class_mix
        self.calibrated = calibrated
        self.threshold = threshold
        self.sensitivity = sensitivity
        self.specificity = specificity
        self.options = options
        self.out = out
        self.random_state = random_state

    def fit(self, X: Any, y: Any, clients: Any = None, groups: Any = None) -> Self:  # noqa: N803
        """Train on a DataFrame or an array.

        `clients` names each sample's client. `groups` names each sample's patient, whose samples
        then stay together in every fold. A DataFrame's column of patient ids is found without it.
        """
        samples = self._checked(X, reset=True)
        if y is None:
            raise InputError("This estimator requires y to be passed, but the target y is None.")
        shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
        self._multi_label = len(shape) == 2 and shape[1] > 1
        labels = self._marks(y) if self._multi_label else self._class_names(y)
        check_consistent_length(samples, labels, clients, groups)
        if hasattr(samples, "columns") and getattr(y, "name", None) in samples.columns:
            raise InputError(f"X has the column {y.name!r}, which is the label. Leave it out.")

        data = GivenSamples(samples, labels, _as_column(clients), _as_column(groups))
        if groups is not None and pd.isna(data.groups).any():
            raise InputError("Some groups are missing. Give each such sample a group of its own.")
        monitor = PythonWarnings(as_options=True)
        self.notices_ = monitor.notices
        try:
            with one_run_at_a_time(), tempfile.TemporaryDirectory() as scratch:
                self.model_ = self._trained(data, Path(scratch), monitor)
        except RunStoppedError:
            raise
        except FedtailError as error:
            raise InputError(in_python(str(error), as_options=True)) from None
        self._columns = _columns_of(list(map(str, self.classes_)), self.model_)
        return self

    def _class_names(self, y: Any) -> Array:
        """Set `classes_`, and return each sample's class as text."""
        labels = column_or_1d(y, warn=True)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("The data has only one class. Training needs two classes or more.")
        written: Array = np.array([str(label) for label in self.classes_], object)[codes]
        return written

    def _marks(self, y: Any) -> Any:
        """Set `classes_` to the columns' names or positions, and return the marks."""
        self.classes_ = np.array(getattr(y, "columns", range(np.shape(y)[1])))
        return self._dense(y)

    @staticmethod
    def _dense(y: Any) -> Any:
        return y.toarray() if hasattr(y, "toarray") else y

    def predict_proba(self, X: Any) -> Array:  # noqa: N803
        """Return a row of risks for each sample, in the order of `classes_`."""
        check_is_fitted(self)
        probabilities = self.model_.predict_proba(self._checked(X, reset=False))
        return probabilities[:, self._columns]

    def predict(self, X: Any) -> Array:  # noqa: N803
        """Return each sample's class, in the type that the labels had, or its row of 0 and 1."""
        check_is_fitted(self)
        answers = self.model_.predict(self._checked(X, reset=False))
        if self._multi_label:
            return answers[:, self._columns]
        in_order = [self.model_.classes[column] for column in self._columns]
        labels: Array = self.classes_[np.array(names.positions(answers, in_order), int)]
        return labels

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:  # noqa: N803
        """Return the accuracy. With several labels, a sample needs all its known ones right."""
        answers = self.predict(X)
        if self._multi_label:
            marks = pd.DataFrame(self._dense(y)).to_numpy(float, na_value=np.nan)
            y = np.where(np.isnan(marks), answers, marks)
        return float(accuracy_score(y, answers, sample_weight=sample_weight))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_columns")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def _checked(self, samples: Any, reset: bool) -> Any:
        """Return a DataFrame as it is, since it may hold text and dates, or else an array."""
        if hasattr(samples, "columns") and (reset or hasattr(self, "feature_names_in_")):
            named = samples if reset else self._with_unused_columns(samples)
            validate_data(self, named, reset=reset, skip_check_array=True)
            if hasattr(self, "feature_names_in_"):
                return samples
        checks = {"accept_sparse": "csr", "allow_nd": True, "ensure_all_finite": "allow-nan"}
        checked = validate_data(self, samples, reset=reset, **checks)
        if not reset and hasattr(self, "feature_names_in_"):
            return pd.DataFrame(checked, columns=self.feature_names_in_)
        return checked

    def _with_unused_columns(self, samples: Any) -> Any:
        """Return a DataFrame with any training columns that it lacks and the model does not use."""
        trained_on = list(self.feature_names_in_)
        lacking = [name for name in trained_on if name not in samples.columns]
        others = [name for name in trained_on if name not in lacking]
        if not lacking or list(samples.columns) != others or not hasattr(samples, "reindex"):
            return samples
        if any(map(names.Finder(input_columns(self.model_)), lacking)):
            return samples
        return samples.reindex(columns=trained_on)

    def _trained(self, data: GivenSamples, scratch: Path, monitor: Monitor) -> Predictor:
        """Train with the estimator's parameters, and return the model."""
        options = {"method": self.method, "seed": self._seed(), **(self.options or {})}
        if self._multi_label:
            options["data.multi_label"] = True
        if data.clients is None:
            options = {"clients": 1, **options}
        target = target_of(list(map(str, self.classes_)), self._multi_label)
        aims = aims_of(target, self.threshold, self.sensitivity, self.specificity)
        needs_scores = self.calibrated or any(aim.rate for aim in aims)
        is_scored = self.out or needs_scores or options.get("folds")
        if is_scored:
            options = {"folds": _USUAL_FOLDS, **options}
        given = read_options(None, {**options, "data": data, "out": self.out or scratch})
        spec, folder = planning.one_run(given, "fit", monitor)
        if spec.source.kind == "table" and "training.precision" not in given.stated:
            # In single precision, a row's last digits would depend on its place among the others.
            spec = spec.changed("training", precision="float64")
        if is_scored:
            error = execute(spec, folder, monitor, spec.config.running.workers)["error"]
            if self.out:
                training.write_report(folder)
            if error:
                raise RunStoppedError(error)
        else:
            fit_only(spec, folder, monitor)
        return load(
            folder,
            class_mix=self.class_mix,
            calibrated=self.calibrated,
            threshold=self.threshold,
            sensitivity=self.sensitivity,
            specificity=self.specificity,
            network=given.objects.get(spec.config.model.name),
        )

    def _seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))


def _as_column(given: Any) -> Array | None:
    return None if given is None else column_or_1d(given)


def _columns_of(class_names: list[str], model: Predictor) -> list[int]:
    """Return each class's place among the model's, which has its own order and spelling."""
    if model.described_only:
        raise InputError(
            f"class_names describes {listing(map(repr, model.described_only))}, which y lacks. An "
            "estimator predicts only the classes in y, so leave those out or use fedtail.run."
        )
    columns = names.positions(class_names, model.classes)
    if sorted(columns) != list(range(len(model.classes))):
        raise InputError(
            f"The labels {listing(map(repr, class_names))} were read as the classes "
            f"{listing(map(repr, model.classes))}. Rename those that are empty, or that differ "
            "only in letter case or spacing."
        )
    return columns
