"""TRL's GRPO trains against a real `vllm serve`. TRL itself compares their log-probabilities."""

import os

import pytest
import torch
import transformers

import tensorway as tw
from rigs.engines import grpo, models
from rigs.engines.models import PROMPT, mismatch
from tensorway.launch.scratch import reserve_port


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models.randomise(model := models.dense(), 0)
    model.save_pretrained(path := tmp_path_factory.mktemp("model"))
    return models.save_without_weights(model, path)


@pytest.fixture(scope="module")
def server(serve, folder):
    return serve(folder, **grpo.SERVER_OPTIONS).wait_ready()


@pytest.fixture
def env(relay_cluster):
    return {"TENSORWAY_AGENT": relay_cluster.socket("trainer")}


def check_training(output, folder, server):
    differences = grpo.differences(output)
    assert len(differences) == grpo.STEPS and max(differences) < 1e-4, differences
    # The steps were large enough that a server left behind would have been noticed.
    untrained = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert mismatch(untrained, PROMPT, server.generate(PROMPT)) > 0.05


def test_the_example(start_program, env, folder, server, tmp_path):
    start_program(grpo.run_example, folder, server.url, tmp_path, env=env).wait()
    check_training(tmp_path, folder, server)


def train_with_lora(folder, url, output):
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    from tensorway.adapters.trl import GRPOTrainer

    def new_trainer(**config):
        config |= {"use_cpu": True, "bf16": False, "max_completion_length": 8, "logging_steps": 1}
        return GRPOTrainer(
            model=str(folder),
            reward_funcs=lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids],
            args=trl.GRPOConfig(output, learning_rate=0.02, max_steps=grpo.STEPS, **config),
            train_dataset=Dataset.from_list([{"prompt": str(n)} for n in range(16)]),
            peft_config=LoraConfig(target_modules="all-linear"),
            tensorway_name="lora",
        )

    with pytest.raises(tw.InputError, match='vllm_mode="server"'):
        new_trainer()
    new_trainer(use_vllm=True, vllm_mode="server", vllm_server_base_url=url).train()
    # Between syncs the weights change, so the set must offer no version.
    assert tw.connect().describe("lora").versions == []
    assert tw.connect().describe("lora").world_size == int(os.environ["WORLD_SIZE"])
    torch.distributed.barrier()


def test_two_processes_train_a_lora(start_program, env, folder, server, tmp_path):
    with reserve_port("127.0.0.1") as holder:
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(holder.getsockname()[1])}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    call = train_with_lora, folder, server.url, str(tmp_path)
    for rank in [start_program(*call, env=env | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]:
        rank.wait()
    check_training(tmp_path, folder, server)
