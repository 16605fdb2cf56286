"""Training alone, the lower end that federated training is judged against."""

from fedtail.methods.part import Part


class Local(Part):
    """For reference: each client trains alone, and nothing is averaged.

    Scores are means over the clients' models on all test samples. The clients still share the
    initial weights and the scaling of the inputs.
    """

    slot = "personalisation"

    def supports_multi_label(self) -> bool:
        return True

    def keeps(self, name: str) -> bool:
        return True
