"""A seeded slice of PyTorch's operator database; all of it in the long profile, and on a GPU."""

import random

import opinfo
import pytest
from conftest import LONG
from placement import DEVICE

CHOSEN = opinfo.op_db if LONG or DEVICE == "cuda" else random.Random(0).sample(opinfo.op_db, 150)


@pytest.mark.parametrize("op", CHOSEN, ids=opinfo.name_of)
def test_an_operator_is_right_or_clearly_refused(op):
    outcome, cause = opinfo.check(op, opinfo.SAMPLES if LONG else 4, seed=1) or ("by rules", "")
    assert outcome != "wrong" and (outcome != "raised" or op.name == opinfo.READS_ITS_INDICES), cause
