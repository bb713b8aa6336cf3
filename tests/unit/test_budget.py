import asyncio
import random
import tempfile

import pytest

from pixserve.handlers.errors import InferenceError, Overloaded
from pixserve.serving.engine import Answer
from pixserve.serving.gateway.budget import Budget, Outbox


class Client:
    has_stalled = was_evicted = False

    def evict(self):
        self.was_evicted = True


@pytest.mark.parametrize("seed", range(20))
def test_a_budget_is_never_exceeded_and_evicts_only_the_stalled(seed):
    rng, budget, held = random.Random(seed), Budget(1000), {}
    clients = [Client() for _ in range(30)]
    for _ in range(500):
        client, size = rng.choice(clients), rng.randrange(500)
        client.has_stalled = rng.random() < 0.2
        if rng.random() < 0.2:
            budget.release(client)
            held.pop(client, 0)
        elif budget.hold(client, size):
            held[client] = size
        for each in [each for each in clients if each.was_evicted]:
            assert each.has_stalled and each is not client
            each.was_evicted = False
            del held[each]
        assert sum(held.values()) <= 1000


def test_large_requests_leave_room_for_smaller_ones_and_the_largest_fits_beside_them():
    budget = Budget(1000)
    while budget.hold(Client(), 50):
        pass
    assert budget.hold(Client(), 10)
    budget = Budget(1000)
    assert budget.hold(Client(), 10) and budget.hold(Client(), 5000) and budget.hold(Client(), 10)
    assert not budget.hold(Client(), 0, expected=5000)


def crowded():
    budget = Budget(1000, evicts=False)
    assert budget.hold(Client(), 5000)
    return budget


async def through(outbox, answer):
    try:
        await outbox.take(answer)
        return b"".join([piece async for piece in answer.rest])
    finally:
        outbox.close()


def test_a_stream_arrives_in_order_from_memory_and_from_disk():
    rng = random.Random(0)
    parts = [rng.randbytes(rng.choice([0, 5, 700_000])) for _ in range(30)]

    async def rest(error=None):
        for part in parts[1:]:
            yield part
        if error:
            raise error

    def sent(stream):
        outbox = Outbox(Client(), crowded(), Budget(10**9))
        return asyncio.run(through(outbox, Answer(200, {}, parts[0], rest=stream)))

    assert sent(rest()) == b"".join(parts)
    with pytest.raises(InferenceError):
        sent(rest(InferenceError()))


def test_a_reply_with_no_room_anywhere_is_refused(monkeypatch, tmp_path):
    def sent(disk):
        outbox = Outbox(Client(), crowded(), disk)
        return asyncio.run(through(outbox, Answer(200, {}, bytes(10**6))))

    with pytest.raises(Overloaded, match="temp folder"):
        sent(crowded())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(Overloaded, match="temp folder"):
        sent(Budget(10**9))
