"""Short forms of the games that the tests of checked answers share."""

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift.games import experts

NO_LOSS = 0 * losses.ZeroOne()


def game(loss=NO_LOSS, **terms):
    return jd.Game(**{"loss": loss, "delta": 0} | terms)


def of_lead(payoff, **terms):
    return experts(2, loss=lambda s: s.mean() + payoff(abs(s[0] - s[1])), **terms)
