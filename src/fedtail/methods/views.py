"""What a part's hooks are shown: the task, a batch, a client or the server."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fedtail.models.classifier import Classifier
from fedtail.models.classifier import Tensors as Tensors
from fedtail.models.input_form import InputForm

if TYPE_CHECKING:
    from fedtail.sums.learner import Learner, Model

#: The rows that a part may ask about. The test rows are never among them.
Rows = Literal["training", "validation"]
#: The names of a cluster's clients, and the tensors in which its model differs from the global one.
Cluster = tuple[Sequence[str], Tensors]
#: The server's samples in one forward pass outside training.
_PASS_SAMPLES = 128


@dataclass(frozen=True)
class Task:
    """What everyone knows before training starts."""

    #: Class names. Labels are positions in this list.
    classes: tuple[str, ...]
    #: The number of training samples of each client that takes part.
    sizes: Mapping[str, int]
    #: The size of the backbone's output.
    features: int
    #: Class counts summed over clients. None unless some part needs "class counts".
    counts: Tensor | None = None
    _: KW_ONLY
    #: With `counts`: how many samples are known not to be cases of each class.
    others: Tensor | None = None
    #: The shape of each of `Step.parameters`. In `Part.extras`, the backbone's and the head's.
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    #: The number of rounds in the run.
    rounds: int = 1
    #: What the model's inputs are like.
    form: InputForm = field(default_factory=lambda: InputForm("table", ()))
    #: Whether the method's loss corrects the class prior.
    balanced_loss: bool = False
    #: Always 0, since no part runs under `--epsilon`.
    noise: float = 0.0
    #: Each class's description from `--class-names`, or None for a class that has none.
    descriptions: tuple[str | None, ...] = ()

    @property
    def multi_label(self) -> bool:
        """Whether a sample's label is a row with 1, 0 or −1 (unknown) for each class."""
        return self.form.multi_label


@dataclass(frozen=True)
class Batch:
    """One client's batch, before the model sees it.

    Hooks that get a batch run under `torch.vmap` when clients are stacked. There a short batch is
    padded, so reduce over samples with `mean` or `mask`, and do not branch on tensor values.
    """

    #: The model's inputs, scaled and augmented, with a row for each sample.
    inputs: Tensor
    #: Each sample's class, as a position in `Task.classes`. With several labels, a row of 1, 0 or
    #: −1 (unknown).
    labels: Tensor
    #: 1 for a real sample and 0 for padding, which always comes last.
    mask: Tensor
    #: Uniform draws from (0, 1), with a row for each sample and `Part.draws` columns.
    random: Tensor
    #: The client's own class counts, as floats.
    counts: Tensor
    #: What this part's server side announced for the round.
    announced: Mapping[str, Tensor]
    _: KW_ONLY
    #: Each sample's position among the client's own, as in `Client.labels`.
    indices: Tensor | None = None
    #: A share of every class for each sample, once a transform has set them. Losses then use them.
    soft_labels: Tensor | None = None
    #: The images before augmentation and scaling, as (sample, channel, height, width). Bytes run
    #: from 0 to 1. None unless some part needs "pixels".
    pixels: Tensor | None = None
    #: An image-text teacher's logits for each sample. None unless some part has such a teacher.
    teacher_logits: Tensor | None = None
    #: The round, counted from 1.
    round: int = 1
    #: How many steps the client has already taken in this round.
    steps_taken: int = 0
    #: The round's learning rate.
    rate: float = 0.0
    _scale: Callable[[Tensor], Tensor] | None = None

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean of one value for each sample, leaving out padding."""
        return (values * self.mask).sum(dim=-1) / self.mask.sum(dim=-1)

    def scaled(self, pixels: Tensor) -> Tensor:
        """Return the model's inputs for images in the form of `pixels`, such as another view."""
        if self._scale is None:
            raise RuntimeError('Batch.scaled works only if a part needs "pixels".')
        return self._scale(pixels)


@dataclass(frozen=True)
class Step(Batch):
    """A batch after the forward pass. It also has all that a `Batch` has."""

    #: The backbone's output, as (sample, feature).
    features: Tensor
    #: The head's output, as (sample, class).
    logits: Tensor
    #: The trainable parameters by name, such as "head.weight".
    parameters: Mapping[str, Tensor]
    #: The same parameters as the client received them this round.
    received: Mapping[str, Tensor]
    #: This part's own trainable parameters, from `Part.extras`.
    extras: Mapping[str, Tensor]
    _: KW_ONLY
    _forward: Callable[[Tensor, Mapping[str, Tensor]], tuple[Tensor, Tensor]] | None = None

    def forward(
        self, inputs: Tensor | None = None, parameters: Mapping[str, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the features and logits of another pass, on other inputs or other parameters.

        Whatever is not given is this step's own. BatchNorm's running statistics do not move.
        """
        if self._forward is None:
            raise RuntimeError("Step.forward works only during training.")
        chosen = {**self.parameters, **(parameters or {})}
        return self._forward(self.inputs if inputs is None else inputs, chosen)


@dataclass(frozen=True)
class Client:
    """One client, outside its training steps. Its tensors are on the training device.

    Its samples are those that it trains on, or its validation samples if the server asked for them.
    """

    #: Its samples' labels, in the form of `Batch.labels`.
    labels: Tensor
    #: Its class counts, as floats.
    counts: Tensor
    #: True for each tail class. None unless some part needs the "tail".
    tail: Tensor | None
    #: What this part's server side announced for the round, or asked with.
    announced: Mapping[str, Tensor]
    #: The received model's head. Leave it unchanged.
    head: nn.Module
    #: `features(which)` gives the received backbone's features, in evaluation mode, for the
    #: samples that a mask or positions select. `features()` gives them all.
    features: Callable[..., Tensor]
    #: This part's state at this client, from `Part.client_state`.
    state: Mapping[str, Tensor]
    #: In `after_training`, `report` and `tally`: the model's tensors after local training.
    trained: Mapping[str, Tensor]
    _rng: Callable[[], np.random.Generator]
    _: KW_ONLY
    #: The model's tensors as received, with those that the client keeps. Leave them unchanged.
    received: Mapping[str, Tensor] = field(default_factory=dict)
    #: This part's own parameters among `received`, from `Part.extras`.
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    #: A number for each sample's group, which is the same at every site. None without groups.
    groups: Tensor | None = None
    #: The round, counted from 1. It is 0 before the first.
    round: int = 1
    #: The round's learning rate.
    rate: float = 0.0
    #: With `trained`: how many steps its training took.
    steps_taken: int = 0
    #: The momentum of its SGD.
    momentum: float = 0.0
    _inputs: Callable[[Tensor | slice], Tensor] | None = None
    _logits: Callable[[Mapping[str, Tensor]], Tensor] | None = None

    def rng(self) -> np.random.Generator:
        """Return a generator seeded by the run's seed, this part and hook, round and client."""
        return self._rng()

    def inputs(self, which: Tensor | slice = slice(None)) -> Tensor:
        """Return the model's inputs, unaugmented, for the samples that `which` selects."""
        if self._inputs is None:
            raise RuntimeError("Client.inputs works only during a run.")
        return self._inputs(which)

    def logits(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Return all its samples' logits, with these tensors in place of the received model's."""
        if self._logits is None:
            raise RuntimeError("Client.logits works only during a run.")
        return self._logits(tensors)


class Answers(dict[str, Tensor]):
    """The sums of clients' answers, in double precision."""

    #: The clients whose answers are in the sums.
    contributors: tuple[str, ...] = ()
    #: Each of those clients' own `Part.by_site_disclosures`, which are not among the sums.
    by_site: Mapping[str, Tensors]


@dataclass(frozen=True)
class ServerSamples:
    """The samples that the server holds itself. Labelled ones come first, then unlabelled ones."""

    #: The classes of the labelled ones.
    labels: Tensor
    #: How many there are of both kinds together.
    size: int
    #: Where the server runs networks on them.
    device: torch.device
    _inputs: Callable[[Tensor], Tensor]

    def inputs(self, rows: Tensor) -> Tensor:
        """Return the model's inputs, unaugmented and on `device`, for these positions."""
        return self._inputs(rows).to(self.device)

    def outputs(self, network: Classifier, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return a network's features and logits for these positions, on the CPU."""
        with torch.no_grad():
            passes = [network(self.inputs(some)) for some in rows.split(_PASS_SAMPLES)]
        features, logits = zip(*passes, strict=True)
        return torch.cat(features).cpu(), torch.cat(logits).cpu()


@dataclass
class Server:
    """The server in one round, as one part sees it. Its tensors are on the CPU.

    Everything about clients is keyed by their names.
    """

    #: What everyone knows before training starts.
    task: Task
    #: The round, counted from 1. It is 0 in `before_rounds`.
    round: int
    #: This part's state: tensors and plain values in dicts and lists. Change it in place. It is
    #: empty at first and saved in every checkpoint.
    state: dict[str, Any]
    #: The global model's tensors: as broadcast, or in `serve` as the round left them.
    model: Mapping[str, Tensor]
    #: The names in `model` that are trained, as opposed to buffers.
    parameters: tuple[str, ...]
    #: True for each tail class. None unless some part needs the "tail".
    tail: Tensor | None
    #: Seeded by the run's seed, this part and the round.
    rng: np.random.Generator
    #: In `weigh`, the participants' weights so far. Later, the shares that the average used.
    weights: Mapping[str, float] = field(default_factory=dict)
    #: Each participant's received head minus its trained head, if some part needs that.
    head_gradients: Mapping[str, Tensor] = field(default_factory=dict)
    #: What each participant's `report` returned.
    reports: Mapping[str, Tensors] = field(default_factory=dict)
    #: The sum of what the participants' `tally` returned.
    totals: Mapping[str, Tensor] = field(default_factory=dict)
    #: Values for `clients.csv`: `columns[column][client] = value`, for the part's `columns`.
    columns: dict[str, Mapping[str, float]] = field(default_factory=dict)
    _: KW_ONLY
    #: The clients that are asked to train in this round.
    participants: tuple[str, ...] = ()
    #: The round's learning rate.
    rate: float = 0.0
    #: In `update`: each uploaded model, if this part needs "uploads".
    uploads: Mapping[str, Tensors] = field(default_factory=dict)
    #: In `update` under secure sums, which show no `head_gradients`: their weighted mean.
    mean_head_gradient: Tensor | None = None
    #: Those of this part's `optional_disclosures` that some site does not allow.
    withheld: frozenset[str] = frozenset()
    _query: Callable[[Tensors, Rows, Sequence[str] | None], Answers] | None = None
    _fit: Callable[["Learner"], "Model"] | None = None
    _warn: Callable[[str], None] = warnings.warn
    _samples: ServerSamples | None = None
    _new_model: Callable[[], Classifier] | None = None

    @property
    def samples(self) -> ServerSamples:
        """Its own samples, if some part needs "server samples".

        `labels` has the classes of the labelled ones, which come first among `size` in all.
        `inputs(rows)` gives the model's inputs, and `outputs(network, rows)` features and logits.
        """
        if self._samples is None:
            raise RuntimeError('Server.samples works only if a part needs "server samples".')
        return self._samples

    def network(self, tensors: Mapping[str, Tensor]) -> Classifier:
        """Return a new network with these tensors, in evaluation mode, to run on `samples`."""
        if self._new_model is None:
            raise RuntimeError("Server.network works only during a run.")
        network = self._new_model()
        network.load_state_dict(tensors, strict=False)
        return network.placed(self.samples.device, next(network.parameters()).dtype).eval()

    def ask(self, **announced: Tensor) -> Tensors:
        """Return the sum over all clients of this part's `answer` at `model`."""
        return dict(self.query(announced))

    def query(
        self,
        announced: Mapping[str, Tensor] | None = None,
        *,
        rows: Rows = "training",
        clients: Sequence[str] | None = None,
    ) -> Answers:
        """Return the sum of this part's `answer` at `model`, and who contributed to it.

        `clients` limits who is asked. `rows="validation"` needs "validation rows". Real sites must
        all answer before the first round and for the saved model, and may be missing otherwise.
        """
        if self._query is None:
            raise RuntimeError("Clients can be asked only during a run.")
        return self._query(dict(announced or {}), rows, clients)

    def warn(self, text: str) -> None:
        """Tell the user something, now and in the run's report. A repeated text shows once."""
        self._warn(text)
