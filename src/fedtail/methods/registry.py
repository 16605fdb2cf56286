"""The table of parts, and how a name finds a user's own."""

from importlib.metadata import entry_points
from typing import get_args

from fedtail.direct.learner import Direct
from fedtail.errors import FedtailError, listing, unknown
from fedtail.logistic.learner import Logistic
from fedtail.methods.clusters.cfl import Cfl
from fedtail.methods.clusters.clustered import Clustered
from fedtail.methods.clusters.ifca import Ifca
from fedtail.methods.hook_checks import check_hook_names
from fedtail.methods.intervention.ci import CausalIntervention
from fedtail.methods.intervention.influence import Influence
from fedtail.methods.intervention.random_drop import RandomDrop
from fedtail.methods.learner_part import part_for
from fedtail.methods.loss.balanced_softmax import BalancedSoftmax
from fedtail.methods.loss.fedetf import FedEtf
from fedtail.methods.loss.fedgrab import FedGrab
from fedtail.methods.loss.fedlc import FedLc
from fedtail.methods.loss.fedlf import FedLf
from fedtail.methods.loss.fedloge import FedLoGe
from fedtail.methods.loss.fedyoyo import FedYoYo
from fedtail.methods.loss.focal import Focal
from fedtail.methods.loss.gcl import Gcl
from fedtail.methods.loss.ldam import Ldam
from fedtail.methods.loss.logit_adjust import LogitAdjust
from fedtail.methods.part import DEFINED, Part, Slot, import_name
from fedtail.methods.penalty.control_variates import Scaffold
from fedtail.methods.penalty.disa import Disa
from fedtail.methods.penalty.feddyn import FedDyn
from fedtail.methods.penalty.fedprox import FedProx
from fedtail.methods.penalty.moon import Moon
from fedtail.methods.personalisation.fedper import FedPer
from fedtail.methods.personalisation.local import Local
from fedtail.methods.personalisation.pooled import Pooled
from fedtail.methods.served_head.calibrate import Calibrate
from fedtail.methods.served_head.ccvr import Ccvr
from fedtail.methods.served_head.clip2fl import Clip2Fl
from fedtail.methods.served_head.creff import Creff
from fedtail.methods.served_head.rucr import Rucr
from fedtail.methods.served_head.tau_norm import TauNorm
from fedtail.methods.server_step.fedadam import FedAdam
from fedtail.methods.server_step.fedic import FedIc
from fedtail.methods.server_step.fine_tune import ServerFineTune
from fedtail.methods.server_step.median import Median
from fedtail.methods.server_step.server_momentum import ServerMomentum
from fedtail.methods.weights.crepa import Crepa
from fedtail.methods.weights.fedavg import FedAvg
from fedtail.methods.weights.uniform import Uniform
from fedtail.methods.with_direct import WithDirect
from fedtail.sums.learner import Learner
from fedtail.user_code.loading import imported

BUILT_IN: dict[str, type[Part]] = {
    "fedgrab": FedGrab,
    "gcl": Gcl,
    "focal": Focal,
    "ldam": Ldam,
    "fedlc": FedLc,
    "balanced-softmax": BalancedSoftmax,
    "logit-adjust": LogitAdjust,
    "fedyoyo": FedYoYo,
    "fedetf": FedEtf,
    "fedloge": FedLoGe,
    "fedlf": FedLf,
    "fedprox": FedProx,
    "disa": Disa,
    "moon": Moon,
    "scaffold": Scaffold,
    "feddyn": FedDyn,
    "fedavg": FedAvg,
    "uniform": Uniform,
    "crepa": Crepa,
    "ci": CausalIntervention,
    "influence": Influence,
    "random-drop": RandomDrop,
    "server-momentum": ServerMomentum,
    "fedadam": FedAdam,
    "median": Median,
    "server-fine-tune": ServerFineTune,
    "fedic": FedIc,
    "creff": Creff,
    "clip2fl": Clip2Fl,
    "ccvr": Ccvr,
    "rucr": Rucr,
    "tau-norm": TauNorm,
    "calibrate": Calibrate,
    "fedper": FedPer,
    "clustered": Clustered,
    "ifca": Ifca,
    "cfl": Cfl,
    "local": Local,
    "pooled": Pooled,
    "direct": part_for(Direct),
    "logistic": part_for(Logistic),
    "with-direct": WithDirect,
}

#: Names that stand for a list of parts. A run stores the list, so these may improve.
RECIPES = {
    "fedtail": "logit-adjust(tau=1.15)+server-momentum(smoothing=0.8, decay=0.5)"
    "+calibrate(blend=fit, shrinkage=0.2)"
}
DEFAULT_WEIGHTS = "fedavg"
#: The method of a command that names none, and the one that it gets by asking for training.
DEFAULT_WITHOUT_ROUNDS = "direct"
DEFAULT_WITH_ROUNDS = "fedtail"
DEFAULT_COMPARISON = ("fedavg", "uniform", "crepa", "crepa+ci", "fedtail", "direct")
_GROUP = "fedtail.parts"


def available() -> list[str]:
    """Return the built-in names, then those that installed packages add."""
    return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=_GROUP).names)]))


def find(name: str) -> tuple[str, type[Part]]:
    """Return a part's proper name and class, from its name, an entry point or `module:Class`."""
    if name in BUILT_IN:
        return name, BUILT_IN[name]
    if ":" in name:
        found: object = DEFINED.get(name) or imported(name)
    elif name in entry_points(group=_GROUP).names:
        found = imported(entry_points(group=_GROUP)[name].value)
    elif name.lower() in BUILT_IN:
        return find(name.lower())
    else:
        raise unknown("part", name, [*RECIPES, *available()])
    if isinstance(found, type) and issubclass(found, Learner):
        found = part_for(found)
    if not (isinstance(found, type) and issubclass(found, Part)):
        raise FedtailError(f"{name} is not a subclass of fedtail.Part.")
    for known, part in BUILT_IN.items():
        if part is found:
            return known, part
    if getattr(found, "slot", None) not in get_args(Slot):
        raise FedtailError(
            f"{import_name(found)} must set `slot` to one of: {listing(get_args(Slot))}."
        )
    check_hook_names(found)
    return name, found
