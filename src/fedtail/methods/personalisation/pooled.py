"""Training on pooled data, the upper end that federated training is judged against."""

from fedtail.methods.part import Need, Part


class Pooled(Part):
    """For reference: all training samples in one place, with the same epochs and test samples.

    It exists only in simulation. Join it to a method, as in `fedtail+pooled`, to see what
    federation costs that method.
    """

    slot = "personalisation"

    def supports_multi_label(self) -> bool:
        return True

    def needs(self) -> set[Need]:
        return {"pooled data"}
