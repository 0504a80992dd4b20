from tokenloom_gateway.callers import Caller
from tokenloom_gateway.turns import Turns


def test_hosts_take_turns_and_so_do_the_connections_of_each():
    turns = Turns()
    for item in "a1-x", "a1-y", "a2-x", "a3-x", "b1-x", "b1-y":
        turns.add(item, Caller(item[0], connection=item[:2]))
    turns.discard("a3-x")
    assert [turns.pop() for _ in range(len(turns))] == ["a1-x", "b1-x", "a2-x", "b1-y", "a1-y"]
    assert not turns
