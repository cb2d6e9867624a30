import pytest

from rigs.caches import Cache, await_grant
from rigs.sets import WAIT
from tensorway.client.control import CoordinatorSession
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address


@pytest.fixture(scope="module")
def control(relay_cluster):
    address = Address.parse(relay_cluster.coordinator)
    with CoordinatorSession(address, Credentials.load()) as control:
        yield control


@pytest.fixture
def granted(connect, unique, control):
    """Gives a cache on `trainer` and one on `node`, which have a grant for lists of pages."""

    def attach(ranks=(2, 2), node="gateway", decode=(), **both):
        prefill = Cache(connect("trainer"), unique("prefill"), ranks[0], 12, **both)
        decode = Cache(connect(node), unique("decode"), ranks[1], 9, seed=1, **both, **dict(decode))
        sides = prefill.select(page=[0]), decode.select(page=[0])
        for client in (prefill.client, decode.client):
            await_grant(control, decode.name, lambda c=client: c.copy(*sides).wait(WAIT))
        decode.expect(prefill, 0, 0)
        return prefill, decode

    return attach
