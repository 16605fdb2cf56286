"""The learner `logistic`: its options, its equations, and the model that they make."""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.data.targets import NO, YES
from fedtail.errors import FedtailError
from fedtail.logistic import equation
from fedtail.logistic.derivatives import (
    TERM_SIDES,
    TERM_SUMS,
    Derivatives,
    Design,
    FoldDerivatives,
    LeverageSums,
    TermSides,
    TermSums,
)
from fedtail.logistic.equation import Equation, coefficients_of, with_patients
from fedtail.logistic.sandwich import BundleGradients, PatientGradients
from fedtail.logistic.terms import Term, reference_category, terms_of
from fedtail.models.classifier import HEAD_BIAS, HEAD_WEIGHT, Classifier
from fedtail.models.fixed.linear_inputs import LinearInputs
from fedtail.scoring.coefficients import Penalty, Regression
from fedtail.sums.arguments import in_precision
from fedtail.sums.federation import Federation
from fedtail.sums.learner import Learner, Model
from fedtail.sums.schema import Schema
from fedtail.sums.statistic import Statistic, Tensors, under
from fedtail.sums.steps import Steps, ask, carry_out, together

#: With so many coefficients, a site sends up to 4 MB in each step.
_MOST_COEFFICIENTS = 1000
#: The fit ends when no coefficient moves by this share of its standard error.
_TOLERANCE = 1e-6
#: The log-odds of a class that no training row has.
_NEVER = -30.0
#: Up to so many groups are taken to be clinics or years, and not patients.
_FEW_GROUPS = 20
#: Values count as equal if their variance is below this share of their mean square.
_ROUNDING = 1e-9
#: With fewer patients on one side of the mean, chance can leave under five on the other.
_SHORT_COLUMN = 100


class Logistic(Learner):
    """Fit a logistic regression to a table, with odds ratios in the columns' own units.

    Newton's method on summed gradients and Hessians gives the fit of the pooled rows. Rare classes
    are often separated, so by default two classes get Firth's penalty, and more get a ridge that is
    chosen on held-out loss. Several labels get a regression each. With repeated patients the
    standard errors are sandwich estimates.

    - `firth` keeps the estimates finite where classes are separated.
    - `ridge` adds λ/2 times the squared slopes, which for numbers are per standard deviation. Three
      inner folds choose λ. If a site withholds the folds' sums, as under a `min_count`, λ is 16.
    - `none` is maximum likelihood. Separated coefficients are left empty with a warning, and
      complete separation is refused.

    Standard errors come from the inverse information, or under `ridge` from the inverse penalised
    Hessian. `coefficients.csv` has the columns `class`, `input`, `estimate`, `standard_error` and
    `odds_ratio`, and the odds ratio's 95% Wald interval from `low` to `high`.
    """

    #: Single precision would round the estimates of nearly collinear columns in their sixth digit.
    precision: ClassVar[str] = "float64"

    penalty: Literal["auto", "firth", "ridge", "none"] = Field(
        "auto", description="by default Firth's for two classes, and a ridge for more"
    )

    def supports_multi_label(self) -> bool:
        return True

    def statistics(self, schema: Schema) -> Sequence[type[Statistic]]:
        # A plan is made before the number of classes is known, so `auto` lists both penalties.
        asked: dict[type[Statistic], bool] = {
            TermSums: True,
            TermSides: True,
            Derivatives: True,
            LeverageSums: self.penalty in ("auto", "firth"),
            FoldDerivatives: self.penalty in ("auto", "ridge"),
            PatientGradients: schema.inputs.grouped,
            BundleGradients: schema.inputs.grouped,
        }
        return [kind for kind, is_asked in asked.items() if is_asked]

    def check(self, schema: Schema) -> None:
        if not is_plain_table(schema):
            raise FedtailError(
                "logistic needs a table of numbers and categories, with no images, signals or "
                "free text. Use --method direct."
            )
        if self.penalty == "firth" and _outcomes(schema) > 2:
            raise FedtailError(
                f"Firth's penalty is for two classes, and this data has {_outcomes(schema)}. "
                "Use logistic(penalty=ridge)."
            )
        # The Hessians of several labels may together have as many numbers as one at the limit.
        most = _MOST_COEFFICIENTS // math.sqrt(equation_count(schema))
        if coefficient_count(schema) > most:
            each = " for each label" if schema.inputs.multi_label else ""
            raise FedtailError(
                f"This table needs {coefficient_count(schema):,} coefficients{each}, and logistic "
                f"fits at most {most:,.0f}. Every column or category has one for each class but "
                "the commonest. Leave out some columns with --ignore, or use --method direct."
            )

    def network(self, schema: Schema) -> Classifier:
        width = schema.inputs.width
        return Classifier(LinearInputs(), nn.Linear(width, len(schema.target)), width)

    def fit(self, federation: Federation, schema: Schema) -> Model:
        return carry_out(self._fit(federation, schema), lambda asked: federation.sum(*asked))

    def equations(
        self, federation: Federation, schema: Schema, tolerance: float
    ) -> Steps[tuple[list[Term], list[Equation]]]:
        """Return the terms that vary, and the fitted equations. Several labels have one each."""
        terms, scales = yield from _varying_terms(schema)
        positions = torch.tensor([term.position for term in terms], dtype=torch.int64)
        names, counts = schema.target.classes, schema.counts.double()
        if schema.target.multi_label:
            marks = torch.stack([schema.others.double(), counts], dim=1)
            begun = [
                equation.begin([name], marks[at], terms, Design(positions, scales, (NO, YES), at))
                for at, name in enumerate(names)
                if marks[at].all()
            ]
        else:
            classes = _present_classes(schema)
            design = Design(positions, scales, tuple(classes))
            others = [names[at] for at in classes[1:]]
            begun = [equation.begin(others, counts[classes], terms, design)] if others else []
        started = yield from together(*begun)
        fits = (equation.fit(one, self._penalty(schema), tolerance, federation) for one in started)
        return terms, (yield from together(*fits))

    def _fit(self, federation: Federation, schema: Schema) -> Steps[Model]:
        terms, equations = yield from self.equations(federation, schema, _TOLERANCE)
        if schema.inputs.grouped:
            measuring = (with_patients(one, federation.allows) for one in equations)
            equations = yield from together(*measuring)
        linear = LinearInputs.of(schema.preprocessing)
        tensors = {**linear.state_dict(prefix="backbone."), **head_of(equations, schema)}
        regression = _regression(equations, terms, self._penalty(schema), schema)
        tensors = in_precision(tensors, schema.dtype)
        return Model(schema, tensors, schema.target.balanced_mix, regression=regression)

    def _penalty(self, schema: Schema) -> Penalty:
        if self.penalty != "auto":
            return self.penalty
        return "firth" if _outcomes(schema) == 2 else "ridge"


def is_plain_table(schema: Schema) -> bool:
    """Return whether every input comes from a column of numbers or categories."""
    return schema.inputs.kind == "table" and not schema.inputs.blocks


def equation_count(schema: Schema) -> int:
    """Return the number of regressions to fit, which is 1 unless there are several labels."""
    return len(schema.target) if schema.target.multi_label else 1


def coefficient_count(schema: Schema) -> int:
    """Return the number of coefficients in one of a table's equations, before any is left out."""
    return (1 + len(terms_of(schema.preprocessing))) * (_outcomes(schema) - 1)


def _outcomes(schema: Schema) -> int:
    return 2 if schema.target.multi_label else len(_present_classes(schema))


def _present_classes(schema: Schema) -> list[int]:
    """Return the classes that have training rows, from the commonest on."""
    order = schema.counts.argsort(descending=True, stable=True)
    present: list[int] = order[schema.counts[order] > 0].tolist()
    return present


def _varying_terms(schema: Schema) -> Steps[tuple[list[Term], Tensor]]:
    """Return the terms that vary, and what each is divided by during the fit.

    That is the root mean square of a number, and 1 for a term of zeros and ones.
    """
    terms, rows = terms_of(schema.preprocessing), sum(schema.sizes.values())
    positions = torch.tensor([term.position for term in terms], dtype=torch.int64)
    empty_flags = torch.tensor([term.empty_flag for term in terms], dtype=torch.int64)
    asked = TermSums(positions), TermSides(positions, empty_flags)
    of_rows, of_sides = yield from together(*map(ask, asked))
    sums, squares = of_rows[TERM_SUMS.name]
    is_binary = torch.isclose(sums, squares, rtol=0, atol=1e-6)
    varies = ~_describes_few_patients(under(TERM_SIDES, of_sides))
    scales = torch.where(is_binary, 1.0, (squares / rows).sqrt())
    return [term for term, kept in zip(terms, varies, strict=True) if kept], scales[varies]


def _describes_few_patients(sides: Tensors) -> Tensor:
    """Return for each term whether under five patients differ from a value that all others have.

    Its coefficient would describe those few. The common value lies on one side of the mean, and no
    other side has five patients. A short skewed column can look so too, and is told by its spread.
    """
    rows, sums, squares = sides["sums"]
    patients = sides["patients"] if sides["all patients"] > _FEW_GROUPS else rows
    has_spread = rows * squares - sums.square() > _ROUNDING * rows * squares
    most, fullest = patients.max(dim=0)
    is_short_and_varied = has_spread.gather(0, fullest[None])[0] & (most < _SHORT_COLUMN)
    few_differ = patients.median(dim=0).values.round() < FEWEST_PATIENTS
    few_have_a_value = patients.sum(dim=0).round() < FEWEST_PATIENTS
    describes_few: Tensor = few_have_a_value | (few_differ & ~is_short_and_varied)
    return describes_few


def head_of(equations: Sequence[Equation], schema: Schema) -> Tensors:
    """Return the linear head on `LinearInputs`. Its logits assume equally common classes."""
    target = schema.target
    weight = torch.zeros(len(target), schema.inputs.width, dtype=torch.float64)
    bias = torch.where(schema.counts > 0, 0.0, _NEVER).double()
    if target.multi_label:
        bias[schema.others == 0] = -_NEVER
    for fitted in equations:
        design = fitted.design
        classes = design.outcomes[1:] if design.label is None else [design.label]
        for at, coefficients in zip(classes, fitted.by_class, strict=True):
            weight[at, design.positions] = coefficients[1:] / design.scales
            bias[at] = coefficients[0]
    prevalence = target.odds(target.shares(schema.tally))
    return {HEAD_WEIGHT: weight, HEAD_BIAS: bias - torch.from_numpy(prevalence).log()}


def _regression(
    equations: Sequence[Equation], varying: Sequence[Term], penalty: Penalty, schema: Schema
) -> Regression:
    """Return what the run's summary keeps of the fit."""
    fitted, target = schema.preprocessing, schema.target
    commonest = int(schema.counts.argmax())
    columns = list(zip(fitted.columns, fitted.mean, strict=True))
    variances = [one.variance for one in equations if one.variance is not None]
    return {
        "penalty": penalty,
        "ridge": {name: one.ridge for one in equations for name in one.classes if one.ridge},
        "reference_class": None if target.multi_label else target.classes[commonest],
        "reference_categories": {
            c.name: reference_category(c.categories) for c, _ in columns if c.categories
        },
        "fills": {column.name: mean for column, mean in columns if column.categories is None},
        "coefficients": {
            name: found for one in equations for name, found in coefficients_of(one).items()
        },
        "constant": [term.name for term in terms_of(fitted) if term not in varying],
        "aliased": [t.name for t in varying if any(t not in one.terms for one in equations)],
        "rows": sum(schema.sizes.values()),
        "independent": variances[0].independent if variances else "rows",
    }
