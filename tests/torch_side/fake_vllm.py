"""A stand-in for the parts of vLLM that call a weight-transfer engine.

Its load plans slice nothing, so every tensor arrives whole.
"""

import importlib
import sys
import tomllib
from collections import namedtuple
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace as Namespace
from typing import Generic, TypeVar

Init, Update = TypeVar("Init"), TypeVar("Update")
_engines = {}


class Engine(Generic[Init, Update]):
    device = "cpu"
    model_config = Namespace(quantization=None)
    parallel_config = Namespace(rank=0, world_size=1, data_parallel_index=0)

    def parse_update_info(self, given):
        return self.update_info_cls(**given)


class LLM:
    def __init__(self, model, tensor_parallel_size, weight_transfer_config):
        project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
        for plugin in project["project"]["entry-points"]["vllm.general_plugins"].values():
            resolve_name(plugin)()
        module, name = _engines[weight_transfer_config["backend"]]
        self.engine = engine = getattr(importlib.import_module(module), name)()
        # The engine's module has imported these stand-ins, so a later test must import it again.
        del sys.modules[module]
        engine.model = Namespace(load_weights=lambda named: model.load_state_dict(dict(named)))
        self.start_weight_update = engine.start_weight_update
        self.finish_weight_update = engine.finish_weight_update

    def init_weight_transfer_engine(self, request):
        self.engine.init_transfer_engine(self.engine.init_info_cls(**request["init_info"]))

    def update_weights(self, request):
        self.engine.update_weights(request["update_info"])


def _plan_loads(_, offered):
    entries = {x.name: Namespace(shape=x.shape, dtype=x.dtype, writes=None) for x in offered}
    return Namespace(entries=entries, get_dest=lambda _: None)


MODULES = {
    "vllm": Namespace(LLM=LLM),
    "vllm.distributed.weight_transfer": Namespace(
        WeightTransferEngineFactory=Namespace(
            register_engine=lambda name, *where: _engines.update({name: where})
        ),
        base=Namespace(
            WeightTransferEngine=Engine,
            WeightTransferInitInfo=object,
            WeightTransferUpdateInfo=object,
            ParamMeta=namedtuple("ParamMeta", "name dtype shape"),
        ),
    ),
    "vllm.model_executor.model_loader": Namespace(
        reload=Namespace(
            plan_loads=_plan_loads,
            **dict.fromkeys(("check_plannable", "start_reload", "finish_reload"), lambda *_: None),
        )
    ),
}
