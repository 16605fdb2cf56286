"""The last step before a reply leaves a site: its noise, and then its masks."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from fedtail import files
from fedtail.config.deployment_options import SiteOptions
from fedtail.deployment.at_site.ledger import Charge, Ledger, charge_for
from fedtail.deployment.at_site.session_files import SessionFiles
from fedtail.deployment.patient_counts import patient_counts
from fedtail.deployment.pooled_outline import outline_counts
from fedtail.deployment.terms import Terms
from fedtail.deployment.wire import CountPatients, Outline, Ready
from fedtail.errors import RefusalError
from fedtail.federation.disclosure import Exit
from fedtail.federation.messages import Reply, Request
from fedtail.federation.protected.masked import Greet, Masked, has_a_share, sealed
from fedtail.federation.protected.pooled_description import counts_in
from fedtail.federation.protected.releases import budget_of, noised, shares_in
from fedtail.methods.method import Method
from fedtail.privacy.fixed_point import UnsummableError
from fedtail.privacy.key_roster import FEWEST_SITES
from fedtail.privacy.sessions import Session

Work = Callable[[Request], Reply]


class Guard:
    """Holds a site to the run's privacy. Nothing of a secure or private run goes around it."""

    def __init__(self, site: SiteOptions, terms: Terms, method: Method, way_out: Exit) -> None:
        self._site = site
        self._terms = terms
        self._method = method
        self._exit = way_out
        self._sessions = SessionFiles(site, files.digest(terms.model_dump(mode="json")))

    def reply(
        self, request: Request, work: Work, held_out: Callable[[], Mapping[str, Any]]
    ) -> Reply:
        """Return what may leave. `work` gives the exact reply, and `held_out` the site's splits."""
        if isinstance(request, Ready) and self._method.private:
            # The limit goes by σ, whatever the number of sites.
            Ledger(self._site).check(self._terms.run, self._charge(FEWEST_SITES))
            work(request)
            return Reply(self._site.name)
        if isinstance(request, Greet | Masked) != self._method.secure:
            raise RefusalError("it masks all of a secure run's replies, and no others")
        if isinstance(request, Greet):
            return self._sessions.greet(request)
        if not isinstance(request, Masked):
            return self._released(request, work, sites=1)

        def seal(session: Session) -> Reply:
            reply = Reply(self._site.name)
            if has_a_share(request, self._site.name, held_out()):
                reply = self._released(request.inner, work, len(session.sites))
            if isinstance(request.inner, Outline):
                counts = outline_counts(reply)
            elif isinstance(request.inner, CountPatients):
                counts = patient_counts(reply)
            else:
                counts = counts_in(request, reply)
            try:
                return sealed(request, reply, counts, session, self._exit)
            except UnsummableError as error:
                raise RefusalError(str(error)) from None

        return self._sessions.answer(request, seal)

    def _released(self, request: Request, work: Work, sites: int) -> Reply:
        """Return the reply with any noise. Only under masks does that depend on the `sites`."""
        if not self._method.private:
            return work(request)
        shares_in(request, self._method)
        budget = budget_of(self._terms.config.privacy, sites)
        exact = work(request)
        return Ledger(self._site).release(
            self._terms.run,
            self._charge(sites),
            request,
            lambda: noised(request, exact, self._method, budget, os.urandom(32)),
        )

    def _charge(self, sites: int) -> Charge:
        config = self._terms.config
        budget = budget_of(config.privacy, sites)
        return charge_for(budget, config.data.named_group, files.digest(config.flat()))
