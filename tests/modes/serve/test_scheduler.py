from hypothesis import given
from hypothesis import strategies as st

from graphparity.base.serving import Serving
from graphparity.base.workload import Request
from graphparity_modes.inprocess.row import Row
from graphparity_modes.serve.scheduler import BlockPool, Cached, Scheduler, Seat


@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=6),
    block=st.integers(1, 9),
    budget=st.integers(1, 30),
    spare=st.integers(0, 6),
)
def test_every_prompt_is_prefilled_within_the_budget_and_the_pool(lengths, block, budget, spare):
    serving = Serving(block, budget)
    pool = BlockPool(serving.blocks_for(max(lengths)) + spare, block, seed=0)
    scheduler = Scheduler(pool, serving, decode_width=1, recurrent=False)
    scheduler.waiting += [Seat(Row(n, Request((1,) * length, 1), slot=n)) for n, length in enumerate(lengths)]
    while scheduler.waiting or scheduler.running:
        plan = scheduler.schedule()
        held = [each for seat in scheduler.running for each in seat.blocks]
        assert 0 < sum(plan.values()) <= budget
        assert len(set(held)) == len(held) == pool.count - pool.free
        for seat, tokens in plan.items():
            seat.computed += tokens
            assert len(seat.blocks) == serving.blocks_for(seat.computed)
            if seat.computed == len(seat.row.tokens):
                scheduler.finish(seat)
    assert pool.free == pool.count


def test_a_block_is_found_only_behind_its_own_prefix_and_a_prefix_outlasts_its_end():
    pool = BlockPool(2, 2, seed=0)
    first = Cached(pool.take()[0], None, (1, 2), generated=False)
    second = Cached(pool.take()[0], first, (3, 4), generated=False)
    pool.offer(first)
    pool.offer(second)
    pool.release([first.block, second.block])
    assert (pool.look_up([1, 2, 3, 4, 5]), pool.look_up([3, 4])) == ([first, second], [])
    assert pool.take() == (second.block, True)
    assert pool.look_up([1, 2, 3, 4]) == [first]
