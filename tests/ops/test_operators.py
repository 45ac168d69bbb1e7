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


def test_staying_split_is_counted_apart_from_being_right(monkeypatch, tmp_path):
    by_name = {opinfo.name_of(op): op for op in opinfo.op_db}
    results = {name: opinfo.check(by_name[name]) for name in ("neg", "trace", "unbind")}
    assert (results["neg"][0], results["unbind"][0]) == ("stays split", "made whole")
    monkeypatch.setattr(opinfo, "PAGE", tmp_path / "page.md")
    opinfo.PAGE.write_text(opinfo.page(results), "utf-8")
    assert opinfo.pinned() == {name: outcome for name, (outcome, _) in results.items()}


@pytest.mark.parametrize("op", opinfo.op_db, ids=opinfo.name_of)
def test_an_operator_keeps_its_outcome(op):
    """The quick run takes the first of the page's samples, whose worst may be better than the page's."""
    outcome, cause = opinfo.check(op, opinfo.SAMPLES if LONG else 1) or ("stays split", "")
    # Other kernels and other releases have other samples, and reach other ops.
    allowed = "raised" if op.name == opinfo.READS_ITS_INDICES else "refused"
    pinned = PINNED.get(opinfo.name_of(op), "stays split") if AS_ON_THE_PAGE else allowed
    assert opinfo.OUTCOMES.index(outcome) <= opinfo.OUTCOMES.index(pinned), cause
    assert outcome == pinned or not (LONG and AS_ON_THE_PAGE), "it does better now: rewrite the page"
