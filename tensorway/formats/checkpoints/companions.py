"""Reads a model's companion files, which are its config and its tokenizer.

`save_model` writes them beside the weights, so that transformers can open the folder.
"""

import json
import re
from collections.abc import Mapping

from tensorway.core.errors import InputError
from tensorway.core.limits import check_limit
from tensorway.core.tensors.dtypes import DType
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.formats.checkpoints.folders import locate, read_small

MAX_COMPANION_BYTES = 128 << 20
_CONFIG = "config.json"
# Only data files match. A model's Python files are code, so they are never copied to other nodes.
COMPANION = re.compile(
    r"(\w+_)?config\.json|(tokenizer|vocab|special_tokens_map|added_tokens|normalizer)\.json"
    r"|chat_template\.(jinja|json)|(merges|vocab)\.txt|\w[\w.-]*\.(model|tiktoken|spm)"
)


def read_companions(path: str, data_dir: DataDir) -> dict[str, bytes]:
    """Reads them from the folder `path`, or from the folder that holds the file `path`."""
    folder, _ = locate(path, data_dir)
    names = [name for name in folder.names() if COMPANION.fullmatch(name)]
    if _CONFIG not in names:
        raise InputError(f"save_model needs {folder.label(_CONFIG)}, or another 'config_from'")
    files = {name: read_small(folder, name, MAX_COMPANION_BYTES) for name in names}
    what = f"bytes of config and tokenizer in {path}"
    check_limit("MAX_COMPANION_BYTES", MAX_COMPANION_BYTES, sum(map(len, files.values())), what)
    try:
        json.loads(files[_CONFIG]).keys()
    except (ValueError, AttributeError, RecursionError):
        raise InputError(f"{folder.label(_CONFIG)} is not a JSON object") from None
    return files


def with_dtype(files: Mapping[str, bytes], dtype: DType) -> dict[str, bytes]:
    """Sets the dtype in config.json, which is the dtype that transformers loads the model in."""
    config = json.loads(files[_CONFIG])
    for key in [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]:
        config[key] = dtype.name
    return {**files, _CONFIG: json.dumps(config, indent=2).encode() + b"\n"}
