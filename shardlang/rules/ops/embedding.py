"""Table lookups. Over a split vocabulary, each rank answers for its own rows and zeros for the rest."""

from __future__ import annotations

from shardlang.rules.call import Call
from shardlang.rules.signature import Rule
from shardlang.rules.table import rule, rule_for

rule("embedding", "rows d, ... -> ... d", kernel="embedding", lookup=True)


@rule_for("embedding_dense_backward")
def _embedding_backward(call: Call) -> Rule:
    whole = "..." if call["scale_grad_by_freq"] else ()
    return Rule("... d, ... -> rows d", whole=whole, kernel="embedding_backward", lookup=True)
