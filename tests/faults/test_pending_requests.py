"""Each reply reaches the request that it answers, even if it is late, repeated or never comes."""

import asyncio
import itertools

import pytest

from tensorway.core.errors import TensorwayError
from tensorway.core.pending import PendingRequests
from tensorway.protos.streams.replies import AwaitedReplies


def test_ids_start_at_one_and_are_never_reused():
    table = PendingRequests()
    assert [table.add("a"), table.add("b")] == [1, 2]
    assert [table.pop(2), table.pop(2), table.get(2), table.get(1)] == ["b", None, None, "a"]
    assert table.add("c") == 3
    assert (len(table), 2 in table, 3 in table) == (2, False, True)
    assert table.pop_all() == ["a", "c"]
    assert (len(table), table.add("d")) == (0, 4)


def test_tables_that_share_ids_never_give_the_same_one():
    ids = itertools.count(1)
    one, other = PendingRequests(ids), PendingRequests(ids)
    assert [one.add("a"), other.add("b"), one.add("c")] == [1, 2, 3]
    assert one.pop(2) is None


def test_requests_can_be_answered_while_they_are_listed():
    table = PendingRequests()
    ids = {name: table.add(name) for name in "abc"}
    assert [table.pop(ids[name]) for name in table.values()] == ["a", "b", "c"]


def test_only_the_first_reply_from_the_peer_that_was_asked_counts():
    async def main():
        replies, asked, other = AwaitedReplies(), object(), object()
        with replies.expect(asked) as (request_id, future):
            replies.answer(request_id, "from another peer", other)
            replies.answer(request_id + 1, "to another request", asked)
            replies.answer(request_id, "first", asked)
            replies.answer(request_id, "second", asked)
            replies.fail_all("lost", asked)
            return future.result()

    assert asyncio.run(main()) == "first"


def test_losing_a_peer_fails_only_its_own_requests():
    async def main():
        replies, lost, alive = AwaitedReplies(), object(), object()
        with replies.expect(lost) as (_, failed), replies.expect(alive) as (_, waiting):
            replies.fail_all("node a was lost", lost)
            with pytest.raises(TensorwayError, match="node a was lost"):
                failed.result()
            assert not waiting.done()

    asyncio.run(main())


def test_a_request_is_forgotten_when_its_sender_stops_waiting():
    async def main():
        replies = AwaitedReplies()
        with pytest.raises(OSError, match="send"), replies.expect() as (request_id, future):
            raise OSError("cannot send")
        replies.answer(request_id, "late")
        assert not future.done()

    asyncio.run(main())
