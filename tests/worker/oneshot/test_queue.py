from hypothesis import given
from hypothesis import strategies as st

from trunkline_worker.oneshot.queue import MAX_PADDING, BatchLimits, BatchQueue, Item


def filled(items, **limits):
    queue = BatchQueue(BatchLimits(**limits))
    for item in items:
        queue.add(item)
    return queue


def test_with_no_settings_whatever_waits_goes_at_once():
    queue = filled([Item(payload=None) for _ in range(5)], max_rows=4)
    assert [len(queue.take(0)), len(queue.take(0)), queue.take(0)] == [4, 1, float("inf")]


def test_a_delay_holds_a_batch_unless_it_is_full_or_of_a_preferred_size():
    queue = filled(
        [Item(payload=None, arrived=1) for _ in range(15)], max_rows=8, preferred_rows=(2, 4), delay_seconds=0.5
    )
    assert [len(queue.take(1)) for _ in range(3)] == [8, 4, 2]
    assert (queue.take(1.4), len(queue.take(1.5))) == (1.5, 1)


def test_ragged_lengths_are_grouped_and_one_over_the_budget_runs_alone():
    queue = filled([Item(payload=None, length=length) for length in (5, 9, 5, 9, 5, 9, 41)], max_rows=8, max_tokens=40)
    assert [[item.length for item in queue.take(0)] for _ in range(3)] == [[5] * 3, [9] * 3, [41]]


def test_priorities_hold_and_nothing_starves():
    queue, order = filled([Item(payload="low", priority=1)], max_rows=1), []
    for _ in range(12):
        queue.add(Item(payload="high"))
        order.append(queue.take(0)[0].payload)
    assert order.index("low") == 8


@given(
    st.lists(
        st.builds(
            Item,
            payload=st.none(),
            rows=st.integers(1, 4),
            length=st.integers(1, 40),
            group=st.integers(0, 2),
            priority=st.integers(0, 2),
            tenant=st.sampled_from("ab"),
            is_background=st.booleans(),
        )
    )
)
def test_every_item_runs_once_within_the_limits(items):
    queue, taken = filled(items, max_rows=8, max_tokens=200, preferred_rows=(3,)), []
    while queue:
        taken += (batch := queue.take(0))
        rows, longest = sum(item.rows for item in batch), max(item.length for item in batch)
        assert (rows <= 8, rows * longest <= 200, len({item.group for item in batch})) == (True, True, 1)
        assert sum(item.rows * item.length for item in batch) >= rows * longest * (1 - MAX_PADDING)
    assert sorted(map(id, taken)) == sorted(map(id, items))


def test_a_full_batch_does_not_wait_for_another_shapes_delay():
    queue = filled([Item(payload=None, group=group) for group in "abbb"], max_rows=3, delay_seconds=9)
    assert ([item.group for item in queue.take(0)], queue.take(0)) == (["b"] * 3, 9)


def test_tenants_take_turns_whatever_their_priorities_and_the_batch_pool_goes_last():
    items = [Item(payload="pool", tenant="c", is_background=True) for _ in range(2)]
    items += [Item(payload="a", tenant="a", priority=-1) for _ in range(4)]
    items += [Item(payload="b low", tenant="b", priority=1), Item(payload="b", tenant="b")]
    queue = filled(items, max_rows=1)
    assert [queue.take(0)[0].payload for _ in items] == ["a", "b", "a", "b low", "a", "a", "pool", "pool"]


def test_a_batch_is_shared_with_a_tenant_that_is_far_behind_in_arrival():
    queue = filled([Item(payload=None, tenant=tenant) for tenant in "a" * 5000 + "b"], max_rows=4)
    assert [item.tenant for item in queue.take(0)] == ["a", "b", "a", "a"]


def test_a_packed_batch_takes_any_lengths_in_their_turn_up_to_its_tokens():
    items = [Item(payload=None, length=length) for length in (5, 30, 2, 9, 1, 41)]
    queue = filled(items, max_rows=8, max_tokens=40, is_packed=True)
    assert [[item.length for item in queue.take(0)] for _ in range(3)] == [[5, 30, 2], [9, 1], [41]]
