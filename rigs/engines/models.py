"""Tiny random models, and transformers as the oracle for what an engine should generate."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# It fills two pages, so the prefix cache keeps it.
PROMPT = list(range(3, 73))


def dense(**changes):
    """It has biases, a vocabulary that vLLM pads, and fewer KV heads than two ranks."""
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(**{"vocab_size": 259, **sizes, **heads, **changes})
    return build(config)


def experts():
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32}
    # Every token uses every expert, so that rounding cannot change a route.
    routing = {"num_experts": 4, "num_experts_per_tok": 4}
    return build(transformers.Qwen3MoeConfig(vocab_size=259, **sizes, **heads, **routing))


def build(config):
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.config.architectures = [type(model).__name__]
    return model


def randomise(model, seed):
    """Gives every parameter new values, large enough that each one matters to the tokens."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float("norm" in name), 0.1, generator=generator)


def save_without_weights(model, folder):
    """Writes the configuration, and a tokenizer with a token for each byte."""
    tokens = ["<pad>", "<eos>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        folder
    )
    model.config.save_pretrained(folder)
    return folder


def mismatch(model, prompt, generated):
    """Gives how far an engine's greedy tokens and log-probabilities are from the model's.

    A token that is not the model's likeliest counts by how much less likely it is.
    """
    tokens, logprobs = generated
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    expected = logits.float().log_softmax(-1)
    chosen, best = expected[range(len(tokens)), tokens], expected.amax(-1)
    return float(torch.cat([chosen - torch.tensor(logprobs), best - chosen]).abs().max())
