"""Lets vLLM run block-fp8 linear layers on a CPU. Import it in place of `cpu`.

The wheel has no quantised CPU kernels. This stand-in multiplies codes by their scales, and
leaves activations as they are. The layers, their parameters and their loaders are vLLM's own.
"""

from rigs.engines import cpu  # noqa: F401 - it must come before vLLM

# isort: split
import torch
from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.utils import replace_parameter


def restored(codes, scales):
    """Returns the float32 values that a matrix stands for. Its sides must be whole blocks."""
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    blocks = codes.float().view(len(scales), -1, scales.shape[1], codes.shape[1] // scales.shape[1])
    return (blocks * scales.float()[:, None, :, None]).view(codes.shape)


def _repack(self, layer):
    # Like a real kernel, it keeps its weights in another order than the checkpoint's.
    replace_parameter(layer, "weight", _flipped(layer.weight))


def _multiply(self, layer, x, bias=None, **_):
    weight = restored(_flipped(layer.weight), layer.weight_scale_inv)
    return torch.nn.functional.linear(x, weight.to(x.dtype), bias)


def _flipped(codes):
    return codes.data.view(torch.uint8).flip(-1).view(codes.dtype)


# In float32, an engine's log-probabilities are exact enough to tell one scale from another.
Fp8Config.get_supported_act_dtypes = classmethod(lambda _: [torch.float32, torch.bfloat16])
CPUFp8BlockScaledMMKernel.is_supported = classmethod(lambda *_: (True, None))
CPUFp8BlockScaledMMKernel.process_weights_after_loading = _repack
CPUFp8BlockScaledMMKernel.apply_weights = _multiply
