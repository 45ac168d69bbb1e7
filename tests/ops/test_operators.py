"""Each operator of PyTorch's database does as well as docs/operators.md says: a rule that is lost fails here."""

import opinfo
import pytest
import torch
from conftest import LONG
from placement import DEVICE

PINNED = opinfo.pinned()
AS_ON_THE_PAGE = DEVICE == "cpu" and f"PyTorch {torch.__version__}" in " ".join(opinfo.PAGE.read_text("utf-8").split())


def test_the_page_pins_nearly_all_and_admits_no_wrong_one():
    assert len(PINNED) > 600 and "wrong" not in PINNED.values()


@pytest.mark.parametrize("op", opinfo.op_db, ids=opinfo.name_of)
def test_an_operator_keeps_its_outcome(op):
    """The quick run takes the first of the page's samples, whose worst may be better than the page's."""
    outcome, cause = opinfo.check(op, opinfo.SAMPLES if LONG else 2) or ("by rules", "")
    # Other kernels and other releases have other samples, and reach other ops.
    allowed = "raised" if op.name == opinfo.READS_ITS_INDICES else "refused"
    pinned = PINNED.get(opinfo.name_of(op), "by rules") if AS_ON_THE_PAGE else allowed
    assert opinfo.OUTCOMES.index(outcome) <= opinfo.OUTCOMES.index(pinned), cause
    assert outcome == pinned or not (LONG and AS_ON_THE_PAGE), "it does better now: rewrite the page"
