"""Updates a real vLLM engine through Tensorway, and compares its logits with transformers'.

vLLM's wheel has no CPU kernels. Its engine, workers, models and loaders run here as they are, and
the forward pass uses torch's attention with no KV cache. Nothing is generated.

Usage: vllm_on_cpu.py SOCKET MODEL TENSOR_PARALLEL_SIZE
"""

import os
import sys

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_WORKER_MULTIPROC_METHOD="spawn",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_CPU_CI_ENV="1",
    TORCHDYNAMO_DISABLE="1",
    GLOO_SOCKET_IFNAME="lo",
)

import torch
import transformers
import vllm
from vllm.platforms import CpuArchEnum, Platform

import tensorway as tw

TOKENS = list(range(5, 995, 90))

# On x86 vLLM insists on Triton. This runs in each worker too, which imports the main module.
Platform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
torch.ops._C.init_cpu_memory_env = lambda _: None


def attend(layer, query, key, value, **_):
    heads = (
        each.unflatten(1, (-1, layer.head_size)).transpose(0, 1) for each in (query, key, value)
    )
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(*heads, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)


class Probe:
    """Mixed into vLLM's worker."""

    def logits(self):
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.attention import Attention

        Attention.forward = attend
        model = self.get_model()
        with torch.inference_mode(), set_current_vllm_config(self.vllm_config):
            hidden = model(torch.tensor(TOKENS), torch.arange(len(TOKENS)))
            logits = model.compute_logits(hidden)
        return None if logits is None else logits.tolist()

    def weight_bytes(self):
        return sum(parameter.nbytes for parameter in self.get_model().parameters())

    def received_bytes(self):
        return self.weight_transfer_engine._receiver.received_bytes


def update(engine, **info):
    engine.start_weight_update()
    engine.update_weights({"update_info": info})
    engine.finish_weight_update()


def main(socket, path, tensor_parallel_size):
    engine = vllm.LLM(
        path,
        dtype="float32",
        load_format="dummy",
        tensor_parallel_size=int(tensor_parallel_size),
        weight_transfer_config={"backend": "tensorway"},
        worker_extension_cls="tests.torch_side.vllm_on_cpu.Probe",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=128,
        kv_cache_memory_bytes=64 << 20,
        gpu_memory_utilization=0.05,
        compilation_config={"custom_ops": ["none"]},
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    with tw.connect(socket) as client:
        policy = client.attach("policy", model)
        info = {"name": "engine", "source": "policy", "socket": socket, "timeout": 60}
        engine.init_weight_transfer_engine({"init_info": info})
        for version in (1, 2):
            with policy.write(version), torch.no_grad():
                for parameter in model.parameters():
                    parameter += 0.01 * torch.randn_like(parameter)
                expected = model(torch.tensor([TOKENS])).logits[0]
            stale = torch.tensor(engine.collective_rpc("logits")[0])
            assert not torch.allclose(stale, expected, atol=1e-2)
            update(engine, version=version, verify=True)
            fresh = torch.tensor(engine.collective_rpc("logits")[0])
            torch.testing.assert_close(fresh, expected, atol=1e-3, rtol=1e-3)
            print(
                f"version {version}: logits differ by at most {(fresh - expected).abs().max():.1e}"
            )
        held, received = map(engine.collective_rpc, ("weight_bytes", "received_bytes"))
        print(f"the ranks hold {held} bytes, and all together received {received[0]}")
        assert received[0] <= sum(held)


if __name__ == "__main__":
    main(*sys.argv[1:])
