"""Which modules' docstrings the reference shows, and under which heading.

A module is shown if its docstring has more than one paragraph. One that is named in full stands
only where it is named, even if a pattern elsewhere matches it.
"""

from collections.abc import Iterator
from pathlib import Path

from markup import inline, prose
from source import ROOT, module_docstring

#: The modules of each heading, as patterns inside the package.
TOPICS = {
    # files.md
    "Tables": "data/read/tables/reader.py data/read/tables/*.py config/mends.py",
    "Labels": "data/targets.py data/read/tables/label_marks.py data/read/label_kind.py",
    "Free text": "models/text_encoder.py models/word_counts.py models/joined_features.py",
    "Images": "data/read/images/folders.py data/read/images/*.py data/read/mixed_inputs.py",
    "Arrays and other sources": "data/read/*.py data/read/benchmark_sets/*.py",
    "Size limits": "data/limits.py",
    "The cache": "data/cache.py models/feature_cache.py",
    "Data checks": "agreement/data_check.py data/screening/*.py data/preprocessing.py "
    "serving/unusual_rows.py",
    "Patients and splits": "data/patients/grouping.py data/patients/ids.py data/patients/*.py "
    "data/split/holdout.py data/split/*.py data/subgroups.py",
    "The server's own samples": "runs/server_data.py",
    "Run folder": "store/run_folder.py store/*.py",
    "Run summary": "store/summary.py",
    "Model file": "store/model_file.py store/trust.py",
    "ONNX": "serving/onnx/export.py serving/onnx/*.py",
    "Reports": "report/**/*.py",
    "Schema file": "config/declared.py data/declaring.py data/read/declared_samples.py "
    "data/read/tables/separate_records.py",
    "Ledger": "deployment/at_site/ledger.py",
    "Deployment files": "deployment/plan.py deployment/records.py deployment/history.py "
    "deployment/hosting/scaffold.py deployment/at_site/results.py deployment/at_site/sent_items.py",
    "Earlier releases": "migrate.py",
    # methods.md
    "Inside direct": "direct/table_fit.py direct/fit.py direct/linear_heads.py "
    "direct/ridge_head.py direct/discriminant_head.py direct/direction_head.py "
    "direct/trees/boosting.py direct/trees/generation.py direct/trees/gradient_sums.py "
    "direct/trees/splitting.py direct/head_blend.py direct/risk_calibration.py direct/**/*.py",
    "Inside logistic": "logistic/terms.py logistic/*.py",
    "Models for one site": "site_models.py serving/adapting.py",
    "Networks": "models/catalogue.py models/compact.py models/pretrained.py models/frozen.py "
    "models/feature_precision.py models/adapters.py models/user_network.py data/strong_views.py",
    "Scores and intervals": "scoring/histograms.py scoring/ranking.py scoring/intervals.py "
    "scoring/bundles.py scoring/across_sites.py scoring/meta_analysis.py scoring/within_sites.py "
    "scoring/promises.py scoring/expected_rates.py scoring/**/*.py evaluation/*.py "
    "agreement/patient_table.py data/small_cells.py",
    "Predictions": "serving/output_rule.py runs/risk_correction.py serving/promised_decisions.py "
    "serving/*.py",
    "Comparisons": "analysis/*.py runs/compare.py runs/cluster.py runs/explaining/*.py",
    # statistics.md
    "Secure aggregation": "sums/masks.py privacy/sessions.py privacy/*.py methods/protected/*.py "
    "deployment/at_site/session_files.py deployment/at_site/uploads.py",
    "Differential privacy": "sums/noise.py privacy/accounting.py config/privacy_limits.py",
    "Deployment": "deployment/*.py deployment/at_site/*.py api/rehearsal.py "
    "deployment/hosting/gate.py deployment/hosting/credentials.py "
    "deployment/hosting/coordinator.py deployment/hosting/node.py",
    "Evaluation at sites": "deployment/evaluating/server.py deployment/evaluating/*.py",
    "An existing Flower federation": "flower/apps.py",
    # options.md
    "Presets": "config/presets.py",
}
_NAMED = {ROOT / pattern for patterns in TOPICS.values() for pattern in patterns.split()}


def topic(title: str, *details: str) -> Iterator[str]:
    """Yield a heading, and its modules' docstrings. The details follow the first module's."""
    yield f"## {title}"
    first, *others = _modules(title)
    yield described(first)
    yield from details
    yield from map(described, others)


def described(path: Path) -> str:
    """Return a module's docstring with its first line in bold, or "" if that is all it has."""
    lead, _, body = module_docstring(path).partition("\n\n")
    if not body:
        return ""
    return f"**{inline(' '.join(lead.split()))}**\n\n{prose(body)}"


def _modules(title: str) -> list[Path]:
    paths = []
    for pattern in TOPICS[title].split():
        matches = sorted(ROOT.glob(pattern))
        if not matches:
            raise SystemExit(f"No module matches {pattern}. Mend it in docs/generate/topics.py.")
        if "*" in pattern:
            matches = [path for path in matches if path not in _NAMED]
        paths += matches
    return paths
