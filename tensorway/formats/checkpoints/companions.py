"""Reads a model's companion files: its config, its tokenizer, and an adapter that lies beside it.

`save_model` writes them beside the weights, so that the folder loads as its source does.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorway.core.errors import InputError
from tensorway.core.limits import check_limit
from tensorway.core.tensors.dtypes import CASTABLE, DType
from tensorway.formats.checkpoints.folders import Folder, read_small

MAX_COMPANION_BYTES = 128 << 20

MODEL, ADAPTER = "model", "adapter_model"
_CONFIG, _ADAPTER_CONFIG, _MODULES = "config.json", "adapter_config.json", "modules.json"
# What transformers, peft, Mistral's format and diffusers call their weights, each with its config.
CONFIG_OF_WEIGHTS = {
    MODEL: _CONFIG,
    ADAPTER: _ADAPTER_CONFIG,
    "consolidated": "params.json",
    "diffusion_pytorch_model": _CONFIG,
}
CHAT_TEMPLATES = "additional_chat_templates"

# Libraries read these files unasked, if they find them in a model's folder.
READ_UNASKED = re.compile(
    r"((adapter|generation|tokenizer|(video_)?preprocessor|processor|hf_quant|quantize)_)?"
    r"config\.json|(tokenizer|vocab|special_tokens_map|added_tokens|tekken|modules)\.json"
    r"|chat_template\.(jinja|json)|(merges|vocab)\.txt|tokenizer\.model(\.v\w+)?"
    rf"|{CHAT_TEMPLATES}/\w[\w .-]*\.jinja"
)
# Agents of release 0.1.0 refuse to save any other companion.
_FIRST_COMPANIONS = re.compile(
    r"(?!adapter_)(\w+_)?config\.json|(tokenizer|vocab|special_tokens_map|added_tokens|normalizer)"
    r"\.json|chat_template\.(jinja|json)|(merges|vocab)\.txt|\w[\w.-]*\.(model|tiktoken|spm)"
)
_SUBFOLDER = r"\w[\w.-]*"
# Only data files match. A model's Python files are code, so they are never copied to other nodes.
COMPANION = re.compile(
    rf"{READ_UNASKED.pattern}|{_FIRST_COMPANIONS.pattern}|{ADAPTER}\.safetensors"
    r"|(?=\w)[\w-]*(config|vocab)[\w-]*\.json|dict\.txt|bpe\.codes|\w+\.tokenizer"
    r"|(params|emoji|byte_maps|word_shape|word_pronunciation)\.json"
    rf"|{_SUBFOLDER}/(\w*config\.json|model\.safetensors)"
)
# Other files that a model may need. Indexes and a trainer's logs are not among them.
_WORTH_A_WARNING = re.compile(
    r"(?!\.|trainer_state|\w+_results|.*\.index\.json$)(.*\.(py|json|jinja)|adapter_.*|.*/.*)"
)


class Companions(NamedTuple):
    weights_name: str  # The weights are saved as WEIGHTS_NAME.safetensors.
    files: dict[str, bytes]
    left_out: list[str]


def read_companions(folder: Folder, loaded: str, with_adapter: bool) -> Companions:
    """`loaded` is the file or index from which the weights come, or "" if they are from elsewhere.

    `with_adapter` says that an adapter that lies beside those weights is part of the model.
    """
    names = folder.names()
    weights_name = _weights_name(folder, names, loaded)
    names += _names_in_subfolders(folder, names)
    if weights_name == ADAPTER:
        # With a config.json, transformers would look for the base model's weights in the folder.
        names = [name for name in names if name != _CONFIG and not name.startswith(ADAPTER)]
    wanted = {name for name in names if COMPANION.fullmatch(name)}
    if weights_name != ADAPTER and not (with_adapter and _ADAPTER_CONFIG in names):
        wanted -= {_ADAPTER_CONFIG, f"{ADAPTER}.safetensors"}
    elif weights_name != ADAPTER and f"{ADAPTER}.safetensors" not in names:
        raise InputError(
            f"{folder.label(_ADAPTER_CONFIG)} has no {ADAPTER}.safetensors beside it: save the "
            f"adapter as safetensors, or load {folder.label(loaded)} to leave the adapter out"
        )
    files: dict[str, bytes] = {}
    total = 0
    for name in sorted(wanted):
        files[name] = read_small(folder, name, MAX_COMPANION_BYTES)
        total += len(files[name])
        what = f"bytes of config, tokenizer and adapter in {folder.label('')}"
        check_limit("MAX_COMPANION_BYTES", MAX_COMPANION_BYTES, total, what)
    config = CONFIG_OF_WEIGHTS[weights_name]
    for name in {config, _CONFIG} & wanted:
        if not isinstance(_parsed(files[name]), dict):
            raise InputError(f"{folder.label(name)} is not a JSON object")
    left_out = [name for name in names if name not in wanted and _WORTH_A_WARNING.fullmatch(name)]
    return Companions(weights_name, files, left_out)


def first_companions(weights_name: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns the files that release 0.1.0 can save, and refuses a model that it cannot."""
    if weights_name != MODEL:
        raise InputError(f"release 0.1.0 cannot save a model's {weights_name}.safetensors")
    return {name: content for name, content in files.items() if _FIRST_COMPANIONS.fullmatch(name)}


def with_config_updated(files: Mapping[str, bytes], cast: DType | None) -> Mapping[str, bytes]:
    """Makes config.json true of the saved weights, which were cast to `cast` if that is given.

    transformers loads a model in the dtype that its config states.
    """
    config = json.loads(files.get(_CONFIG, "{}"))
    # This key would send transformers to the source's own name for its weights.
    renamed = config.pop("transformers_weights", None)
    if _CONFIG not in files or not (cast or renamed):
        return files
    if cast:
        for key in [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]:
            config[key] = cast.name
        _set_inner_dtypes(config, cast)
    return {**files, _CONFIG: json.dumps(config, indent=2).encode() + b"\n"}


def _set_inner_dtypes(config: dict[str, Any], cast: DType) -> None:
    """A model with several parts, such as text and vision, has a config for each inside its own."""
    for key, value in config.items():
        if isinstance(value, dict) and "quantization" not in key:
            _set_inner_dtypes(value, cast)
        elif key in ("dtype", "torch_dtype") and value in [dtype.name for dtype in CASTABLE]:
            config[key] = cast.name


def _weights_name(folder: Folder, names: list[str], loaded: str) -> str:
    possible = [weights for weights, config in CONFIG_OF_WEIGHTS.items() if config in names]
    if not possible:
        raise InputError(f"save_model needs {folder.label(_CONFIG)}, or another 'config_from'")
    return next((weights for weights in possible if loaded.startswith(weights)), possible[0])


def _names_in_subfolders(folder: Folder, names: list[str]) -> list[str]:
    """Lists further chat templates, and the modules of a sentence-transformers model."""
    subfolders = {CHAT_TEMPLATES}
    if _MODULES in names:
        modules = _parsed(read_small(folder, _MODULES, MAX_COMPANION_BYTES))
        if isinstance(modules, list):
            subfolders |= {str(each.get("path")) for each in modules if isinstance(each, dict)}
    found = []
    for subfolder in sorted(subfolders.intersection(names)):
        inside = folder.names(subfolder)
        if f"{MODEL}.safetensors" in inside:
            inside = [name for name in inside if name != "pytorch_model.bin"]
        found += [f"{subfolder}/{name}" for name in inside]
    return found


def _parsed(content: bytes) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None
