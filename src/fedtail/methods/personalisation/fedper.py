"""FedPer (Arivazhagan et al., 2019)."""

from fedtail.methods.part import Part


class FedPer(Part):
    """Average only the backbone. Each client keeps its own head from round to round.

    There is no global classifier, so scores are means over the clients' models. Departures: only
    the last layer is personal, and all heads start from the same initial values.
    """

    slot = "personalisation"

    def supports_multi_label(self) -> bool:
        return True

    def keeps(self, name: str) -> bool:
        return name.startswith("head.")
