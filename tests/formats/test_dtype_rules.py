import re

import pytest
import yaml

from tensorway.formats.config.dtype_rules import choose_rules, model_dtype, rounding_warning
from tensorway.formats.config.job import load_job

BIG, SMALL = [64, 64], [8]
PLAIN = {"embed.weight": ("f32", BIG), "norm.scale": ("f32", SMALL)}
MASKED = PLAIN | {"attn.bias": ("u8", [512, 512]), "attn.masked_bias": ("f32", [])}
ROUTED = {f"{n}.up.weight": ("bf16", BIG) for n in range(2)} | {
    f"{n}.gate.weight": ("f32", SMALL) for n in range(2)
}
FP8 = {
    "embed.weight": ("bf16", SMALL),
    "q.weight": ("f8_e4m3", BIG),
    "q.bias": ("bf16", SMALL),
    "q.weight_scale_inv": ("f32", BIG),
    "attn.k_scale": ("bf16", []),
}
GPTQ = {"embed.weight": ("f16", BIG), "q.qweight": ("i32", BIG), "q.scales": ("f16", SMALL)}
NF4 = PLAIN | {"q.weight": ("u8", [64, 1]), "q.weight.absmax": ("f32", SMALL)}


@pytest.fixture
def parse(tmp_path):
    def parse(model, dtype):
        tensors = {name: {"dtype": x, "shape": shape} for name, (x, shape) in model.items()}
        job = {
            "source": {"name": "s", "devices": "a/cpu:0", "tensors": tensors},
            "destinations": [{"name": "d", "devices": "a/cpu:0", "dtype": dtype}],
        }
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
        job = load_job(tmp_path / "job.yaml")
        return job.source.tensors, job.destinations[0].dtype_rules

    return parse


def test_the_first_glob_that_matches_wins(parse):
    chosen = choose_rules(*parse(FP8, {"*scale*": "keep", "q.*": "f64", "*.bias": "f16"}))
    assert {name: str(rule.dtype) for name, rule in chosen.items()} == {
        "q.weight_scale_inv": "None",
        "attn.k_scale": "None",
        "q.bias": "float64",
    }


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (PLAIN, "bf16"),
        (MASKED, "bf16"),
        (PLAIN | {"half.weight": ("f16", SMALL)}, "bf16"),
        (ROUTED, "f32"),
        (ROUTED, {"*.gate.*": "bf16", "*": "f16"}),
        (FP8, "keep"),
        (GPTQ, "f16"),
    ],
)
def test_casts_that_are_meant_give_no_warning(parse, model, dtype):
    assert rounding_warning(*parse(model, dtype)) is None


@pytest.mark.parametrize(
    ("model", "dtype", "precise"),
    [
        (ROUTED, "bfloat16", ["0.gate.weight", "1.gate.weight"]),
        (ROUTED, {"0.gate.*": "float16", "*": "float16"}, ["1.gate.weight"]),
        (FP8, "bfloat16", ["q.weight_scale_inv"]),
        (FP8, "float16", ["attn.k_scale", "q.weight_scale_inv"]),
        (GPTQ, "bfloat16", ["q.scales"]),
        (NF4, "bfloat16", ["q.weight.absmax"]),
        ({"w": ("f8_e4m3", BIG), "w_scale": ("f32", []), "b": ("f32", SMALL)}, "f16", ["w_scale"]),
    ],
)
def test_a_warning_names_the_tensors_and_a_mapping_that_keeps_just_those(
    parse, model, dtype, precise
):
    warning = rounding_warning(*parse(model, dtype))
    assert re.search(r"job\.yaml:\d+: destinations\[0\]\.dtype", warning)
    assert f"rounds {', '.join(map(repr, precise))}, which" in warning
    tensors, rules = parse(model, yaml.safe_load(re.search(r"write dtype: ({.*})", warning)[1]))
    assert (
        sorted(n for n, rule in choose_rules(tensors, rules).items() if not rule.dtype) == precise
    )
    assert rounding_warning(tensors, rules) is None


def test_the_models_dtype_is_that_of_most_of_its_weights(parse):
    assert model_dtype(*parse(FP8, {"*scale*": "keep", "*": "f16"})).name == "float16"
    assert model_dtype(*parse(ROUTED, {"*.gate.*": "f16"})) is None
