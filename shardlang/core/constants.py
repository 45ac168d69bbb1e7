"""The common specs, by name."""

from shardlang.core.spec import Spec


def _specs(texts: str) -> list[Spec]:
    return [Spec.parse(text) for text in texts.split()]


R, S0, S1, S01, S10 = _specs("R S0 S1 S01 S10")
RR, S0R, S1R, RS0, RS1, S0S1, S1S0 = _specs("RR S0R S1R RS0 RS1 S0S1 S1S0")
S01R, S10R, RS01, RS10 = _specs("S01R S10R RS01 RS10")
RRR, S0RR, S1RR, RS0R, RS1R, RRS0, RRS1 = _specs("RRR S0RR S1RR RS0R RS1R RRS0 RRS1")
S0S1R, S0RS1, RS0S1, S1S0R, S1RS0, RS1S0 = _specs("S0S1R S0RS1 RS0S1 S1S0R S1RS0 RS1S0")
S01RR, RS01R, RRS01 = _specs("S01RR RS01R RRS01")

__all__ = [name for name, value in list(globals().items()) if isinstance(value, Spec)]
