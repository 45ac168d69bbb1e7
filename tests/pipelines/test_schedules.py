"""Schedules as data: they end, keep their bounds on memory, and idle as their formulas say."""

import collections
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardlang as sl
from shardlang.pipelines.schedules import NAMES, Action, Message, Pass


@st.composite
def schedules(draw, fills=False):
    """If it `fills` the pipeline, there is a micro-batch for each rank."""
    name, ranks = draw(st.sampled_from(NAMES)), draw(st.integers(1, 6))
    chunks = draw(st.integers(1, 3)) if name == "interleaved" else 1
    return sl.Schedule(name, ranks, draw(st.integers(ranks if fills else 1, 13)), chunks)


def run_like_nccl(schedule, lists, links):
    """The actions that finish if a message is matched only by its two ranks, and blocks both until then."""
    queues, done, arrived = list(map(collections.deque, lists)), [], set()

    def ends(message):
        return message.source.stage % schedule.ranks, message.target % schedule.ranks

    def advance(rank):
        item = queues[rank][0]
        if isinstance(item, Action):
            onward = item.kind is Pass.FORWARD
            senders = [a for a, b in links if b == item.stage and (a < b) == onward and item.kind is not Pass.WEIGHTS]
            assert all(Message(item._replace(stage=sender), item.stage) in arrived for sender in senders)
            earlier = {Pass.BACKWARD: Pass.FORWARD, Pass.WEIGHTS: Pass.BACKWARD}.get(item.kind)
            assert earlier is None or item._replace(kind=earlier) in done
            done.append(queues[rank].popleft())
            return True
        heads = [queues[end][0] if queues[end] else None for end in ends(item)]
        if not all(isinstance(head, Message) and ends(head) == ends(item) for head in heads):
            return False
        assert heads[0] == heads[1] and item.source in done, "a receive got another message than it was for"
        arrived.add(item)
        for end in set(ends(item)):
            queues[end].popleft()
        return True

    while any(queue and advance(rank) for rank, queue in enumerate(queues)):
        pass
    return done


@given(schedules(), st.booleans(), st.data())
def test_every_schedule_ends_under_nccls_ordering(schedule, training, data):
    stages = range(schedule.stages)
    skips = (
        data.draw(
            st.sets(st.tuples(*[st.sampled_from(stages)] * 2).filter(lambda pair: pair[0] != pair[1]), max_size=4)
        )
        if stages[1:]
        else set()
    )
    links = {*itertools.pairwise(stages), *itertools.pairwise(reversed(stages)), *skips}
    order = schedule.with_messages(links, training)
    done = run_like_nccl(schedule, [schedule.part_of(order, [rank]) for rank in range(schedule.ranks)], links)
    kinds = [*Pass][: 1 + training + (training and schedule.name == "zero-bubble")]
    assert collections.Counter(done) == collections.Counter(
        itertools.starmap(Action, itertools.product(kinds, stages, range(schedule.microbatches)))
    )


@given(schedules(fills=True))
def test_the_idle_share_is_its_formula(schedule):
    work = schedule.microbatches * (3 if schedule.name == "zero-bubble" else schedule.chunks)
    assert schedule.idle_share == pytest.approx((schedule.ranks - 1) / (work + schedule.ranks - 1))


@given(schedules())
def test_live_activations_keep_their_bound(schedule):
    p, m, v = schedule.ranks, schedule.microbatches, schedule.chunks
    longest_round = -(-m // max(1, m // p))
    for rank, actions in enumerate(schedule.actions):
        bound = {"gpipe": m, "zero-bubble": p}.get(schedule.name, p - rank)
        bound = bound if v == 1 else 2 * (p - 1 - rank) + (v - 1) * longest_round + 1
        last = {action[1:]: place for place, action in enumerate(actions)}
        started = [action[1:] for action in actions if action.kind is Pass.FORWARD]
        first = {key: actions.index(Action(Pass.FORWARD, *key)) for key in started}
        live = max(sum(first[key] <= place <= last[key] for key in started) for place in range(len(actions)))
        assert live == schedule.live[rank] <= min(bound, v * m)


def test_names_are_read_as_people_write_them():
    assert {sl.Schedule(name, 2, 4).name for name in ("Zero_Bubble", "zero bubble", " zerobubble")} == {"zero-bubble"}
    with pytest.raises(sl.ShardingError, match="use one of 'gpipe'"):
        sl.Schedule("2f2b", 2, 4)
    with pytest.raises(sl.ShardingError, match="microbatches=0"):
        sl.Schedule("1F1B", 2, 0)
