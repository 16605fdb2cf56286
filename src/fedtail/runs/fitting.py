"""A recorded fit without rounds. It resumes from the sums in its journal."""

import numpy as np

from fedtail.events import Exchanged, Notice, Reached
from fedtail.rounds.loop import RoundRecord
from fedtail.rounds.workspace import Broadcast
from fedtail.runs.own_models import OwnModels
from fedtail.runs.scoreboard import Scoreboard
from fedtail.store.run_folder import JOURNAL
from fedtail.sums.learner import Model

#: Logs and reports go by rounds, so such a fit is recorded as this one round.
_ONLY_ROUND = 1


def fit_and_score(scoreboard: Scoreboard, own_models: OwnModels) -> Model:
    """Return the learner's model, which is scored and checkpointed unless the checkpoint has it."""
    setup, folder, journal = scoreboard.setup, scoreboard.folder, scoreboard.federation.journal
    (name,) = setup.method.learners
    journal.folder = folder / JOURNAL
    if scoreboard.saved is not None:
        state = scoreboard.saved["server"]["parts"][name]
        class_mix = np.array(state.get("class_mix", setup.schema.target.balanced_mix))
        model = Model(setup.schema, state["model"], class_mix, regression=state.get("regression"))
        scoreboard.monitor(Reached(str(folder), _ONLY_ROUND, resumed=True))
        sent = scoreboard.sent_model(model.tensors, _ONLY_ROUND, model.class_mixes)
        scoreboard.replace_lost_evidence(sent)
        journal.discard()
        return model

    model = _fit(scoreboard)
    record = RoundRecord.by_size(Broadcast(_ONLY_ROUND, {}), setup.schema.sizes)
    scoreboard.logs.add_round(_ONLY_ROUND, record)
    scoreboard.progress.weights = dict(record.weights)
    with scoreboard.timed("scoring"):
        sent = scoreboard.sent_model(model.tensors, _ONLY_ROUND, model.class_mixes)
        if model.held_out_risks is not None:
            own_models.fit_with_score(model.held_out_risks, sent)
        scoreboard.score(sent, is_last=True)
    with scoreboard.timed("train", "checkpoints"):
        state = {"model": model.tensors, "class_mix": model.class_mix.tolist()}
        state["regression"] = model.regression
        scoreboard.checkpoint({"parts": {name: state}, "round": _ONLY_ROUND})
    journal.discard()
    scoreboard.monitor(Reached(str(folder), _ONLY_ROUND))
    return model


def _fit(scoreboard: Scoreboard) -> Model:
    """Return the learner's model, and show each exchange."""
    setup, journal = scoreboard.setup, scoreboard.federation.journal
    run, monitor = str(scoreboard.folder), scoreboard.monitor
    if journal.stored_exchanges():
        monitor(Notice(f"Resuming {run} with the sums of {journal.stored_exchanges()} exchanges."))
    journal.on_exchange = lambda exchanges: monitor(Exchanged(run, exchanges))
    with scoreboard.timed("train"):
        return setup.learner.fit(scoreboard.federation, setup.schema)
