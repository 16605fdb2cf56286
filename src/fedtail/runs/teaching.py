"""A teacher's logits for the samples of a simulation, or of a real site."""

import numpy as np

from fedtail.config.schema import Config
from fedtail.data.dataset import TEST, TRAIN, UNUSED, Array
from fedtail.data.split.assignment import Split
from fedtail.events import Monitor, Notice, NoticeKind
from fedtail.hardware import USUAL_THREADS, threads
from fedtail.models.frozen import check_encodable
from fedtail.rounds.learner import Rounds
from fedtail.runs.shared_inputs import encoding_device
from fedtail.sums.learner import Learner

#: A teacher is doubted if it covers less than this share of the way from chance to no errors.
_LEAST_SKILL = 0.1


def teacher_logits(
    learner: Learner, split: Split, config: Config, monitor: Monitor
) -> Array | None:
    """Return a row of logits for each sample, or None if the method has no teacher.

    Only the rows of samples that may be trained on are filled.
    """
    if not isinstance(learner, Rounds) or learner.job.method.taught is None:
        return None
    dataset, task = split.dataset, learner.job.task
    teacher = learner.job.method.taught.teacher_of(task)
    check_encodable(dataset, teacher.pretrained.name)
    # Other seeds and folds train on the samples that this run holds out, and share its cache.
    is_needed = split.sides != UNUSED
    if dataset.sides is not None and not config.data.folds:
        is_needed &= (dataset.sides != TEST) | (split.sides == TRAIN)
    logits = np.zeros((len(is_needed), len(task.classes)), np.float32)
    if is_needed.any():
        device, precision = encoding_device(config)
        with threads(config.running.workers or USUAL_THREADS):
            images = dataset.inputs[is_needed]
            logits[is_needed] = teacher.logits(images, dataset.form, device, monitor, precision)
    return logits


def notice_of_teacher(logits: Array, split: Split) -> Notice:
    """Return how well a simulation's teacher does alone, as a warning if that is near chance."""
    is_trained = split.sides == TRAIN
    labels, answers = split.dataset.labels[is_trained], logits[is_trained].argmax(axis=1)
    balanced = np.mean([np.mean(answers[labels == label] == label) for label in np.unique(labels)])
    chance = 1 / logits.shape[1]
    text = f"The teacher alone has a balanced accuracy of {balanced:.0%} on the training samples."
    if balanced >= chance + _LEAST_SKILL * (1 - chance):
        return Notice(text, NoticeKind.ROUTINE)
    return Notice(
        f"Warning: {text} That is near chance, so it may mislead the clients. Describe the classes "
        "with --class-names, or leave the teacher at its own resolution."
    )
