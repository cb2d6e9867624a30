import random

import pytest

from tensorway.core.errors import InputError
from tensorway.core.units import (
    format_bandwidth,
    format_seconds,
    format_size,
    parse_bandwidth,
    parse_size,
)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8MiB", 8_388_608),
        ("8 mib", 8_388_608),
        ("8\xa0MB", 8_000_000),
        ("1.5KiB", 1536),
        ("4096", 4096),
        ("64 bytes", 64),
        ("1e3B", 1000),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["8M", "8Mbit", "1,5MiB", "-1", "0.3B", "MiB", "", "8MiB/s", "1e99", "nan"]
)
def test_bad_sizes(text):
    with pytest.raises(InputError):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "bandwidth"),
    [
        ("25Gbit", 3.125e9),
        ("25 gbit/s", 3.125e9),
        ("25Gbps", 3.125e9),
        ("25Gb/s", 3.125e9),
        ("100Mbit", 12.5e6),
        ("2.5GB/s", 2.5e9),
        ("1GiB/s", 2**30),
    ],
)
def test_bandwidths(text, bandwidth):
    assert parse_bandwidth(text) == bandwidth


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("25", "no unit"),
        ("25e9", "no unit"),
        ("25GB", "bits or bytes"),
        ("25gb/s", "bits or bytes"),
        ("25GBPS", "bits or bytes"),
        ("25G", "not a bandwidth"),
        ("2,5Gbit", "not a bandwidth"),
        ("0Gbit", "out of range"),
    ],
)
def test_bad_bandwidths(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_bandwidth(text)


def test_any_text_is_a_sane_number_or_an_input_error():
    chance = random.Random(7)
    pieces = [
        *"0199.eE+-_, /\0\n\u0663\u212a\u017f",
        "Gi",
        "k",
        "M",
        "B",
        "b",
        "bit",
        "/s",
        "9" * 30,
    ]
    accepted = 0
    for _ in range(30_000):
        text = "".join(chance.choices(pieces, k=chance.randint(0, 6)))
        for parse in (parse_size, parse_bandwidth):
            try:
                assert 0 <= parse(text) <= 2**60
                accepted += 1
            except InputError:
                pass
    assert accepted > 100


def test_formatting():
    assert [format_size(n) for n in (0, 1000, 1536, 1024**2 - 1)] == [
        "0 B",
        "1000 B",
        "1.5 KiB",
        "1 MiB",
    ]
    assert format_bandwidth(3.125e9) == "25 Gbit"
    assert [format_seconds(s) for s in (0.0421, 4000)] == ["42.1 ms", "4000 s"]
