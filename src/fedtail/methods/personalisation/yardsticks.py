"""The two ends that federated training is judged between."""

from fedtail.methods.part import Need, Part


class Local(Part):
    """For reference: each client trains alone, and nothing is averaged.

    Scores are means over the clients' models on all test samples. The clients still share the
    initial weights and the scaling of the inputs.
    """

    slot = "personalisation"

    def keeps(self, name: str) -> bool:
        return True


class Pooled(Part):
    """For reference: all training samples in one place, with the same epochs and test samples.

    It exists only in simulation. Join it to a method, as in `fedtail+pooled`, to see what
    federation costs that method.
    """

    slot = "personalisation"

    def needs(self) -> set[Need]:
        return {"pooled data"}
