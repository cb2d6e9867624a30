"""A destination whose names share one tensor, as a tied embedding and head do."""

import pytest
import torch

import tensorway as tw


@pytest.fixture
def send(connect, unique):
    client = connect("trainer")

    def send(tensors, into, share=True, **options):
        with client.attach(unique("a"), tensors) as source:
            with source.write(1):
                pass
            with client.attach(unique("b"), into, share=share) as destination:
                return destination.pull(source.name, 1, **options).wait(30)

    return send


def tied(value):
    return dict.fromkeys(("embed", "head"), torch.full((5, 4), value)) | {"norm": torch.zeros(4)}


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("name", ["embed", "head"])
def test_either_name_fills_both(send, name, share):
    replica, weight = tied(0.0), torch.rand(5, 4)
    send({name: weight, "norm": torch.ones(4)}, replica, share, verify=True)
    assert torch.equal(replica["embed"], weight) and torch.equal(replica["head"], weight)
    assert replica["norm"].all()


def test_a_tie_is_sent_once(send):
    replica = tied(0.0)
    assert send(tied(1.0), replica).bytes == (20 + 4) * 4
    assert replica["head"].all()


def test_a_tie_is_never_skipped(send):
    with pytest.raises(tw.InputError, match=r"lacks .* 'embed', 'head'"):
        send({"norm": torch.ones(4)}, tied(0.0))


def test_verify_finds_a_source_whose_two_names_differ(send):
    with pytest.raises(tw.TensorwayError, match="verification failed"):
        send(tied(1.0) | {"head": torch.rand(5, 4)}, tied(0.0), verify=True)
