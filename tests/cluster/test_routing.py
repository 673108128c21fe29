from spillover.cluster.routing import Load, make_policy


def test_least_loaded_spreads_a_burst_before_any_reply():
    policy, loads = make_policy("least_loaded"), {replica: Load() for replica in range(3)}
    for _ in range(9):
        loads[policy.choose(loads)].sent(10)
    assert [load.requests for load in loads.values()] == [3, 3, 3]


def test_least_loaded_avoids_a_long_prefill_until_it_is_done():
    policy, loads = make_policy("least_loaded"), {0: Load(), 1: Load()}
    loads[0].sent(5000)
    loads[1].sent(10)
    assert policy.choose(loads) == 1
    loads[0].dequeued(5000)
    assert policy.choose(loads) == 0


def test_round_robin_keeps_its_order_when_a_replica_leaves():
    policy, loads = make_policy("round_robin"), {replica: Load() for replica in range(3)}
    assert [policy.choose(loads) for _ in range(4)] == [0, 1, 2, 0]
    del loads[1]
    assert [policy.choose(loads) for _ in range(3)] == [2, 0, 2]
