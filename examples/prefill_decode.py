"""A prefill process hands its paged KV cache to a decode process, which finishes the text.

    python examples/prefill_decode.py "The capital of France is"

Prefill holds its cache as three ranks, one per KV head. Decode holds its own as one rank, with the
dimensions in another order, and is given other pages. It never runs the prompt through the model.
"""

import argparse
import json
import multiprocessing
import random
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tensorway as tw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES, PAGE_TOKENS = 64, 4
TIMEOUT = 240


def load_model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


def cache_shape(config):
    """Return the shape of one layer's cache: (kv, page, head, token, dim)."""
    return 2, PAGES, config.num_key_value_heads, PAGE_TOKENS, config.head_dim


@torch.no_grad()
def prefill(socket, tokens, pages, finished):
    model = load_model()
    shape, dims = cache_shape(model.config), ("kv", "page", "head", "token", "dim")
    pool = torch.zeros(model.config.num_hidden_layers, *shape)
    with tw.connect(socket) as client:
        ranks = [
            client.attach(
                "prefill",
                {
                    f"layer.{n}": tw.Shard(layer[:, :, head, None], shape, (0, 0, head, 0, 0), dims)
                    for n, layer in enumerate(pool)
                },
                rank=head,
                world_size=shape[2],
                versioned=False,
            )
            for head in range(shape[2])
        ]
        computed = model(torch.tensor([tokens]), use_cache=True).past_key_values
        for n, layer in enumerate(computed.layers):
            both = torch.cat([layer.keys, layer.values])
            for page, part in zip(pages, both.split(PAGE_TOKENS, dim=2), strict=True):
                pool[n, :, page, :, : part.shape[2]] = part
            for rank in ranks:
                rank.ready(f"request-0/layer.{n}")
        finished.wait(TIMEOUT)


@torch.no_grad()
def decode(socket, cached, last_token, pages, count, answer):
    model = load_model()
    kv, _, heads, _, dim = cache_shape(model.config)
    pool = torch.zeros(model.config.num_hidden_layers, PAGES, PAGE_TOKENS, kv, heads, dim)
    dims = ("page", "token", "kv", "head", "dim")
    shards = {f"layer.{n}": tw.Shard(layer, dims=dims) for n, layer in enumerate(pool)}
    past, generated = DynamicCache(), [last_token]
    with tw.connect(socket) as client, client.attach("decode", shards, versioned=False) as cache:
        for n, layer in enumerate(pool):
            cache.arrival(f"request-0/layer.{n}").wait(TIMEOUT)
            keys, values = layer[pages].flatten(0, 1)[:cached].permute(1, 2, 0, 3)
            past.update(keys[None], values[None], n)
    for _ in range(count):
        logits = model(torch.tensor([generated[-1:]]), past_key_values=past).logits
        generated.append(int(logits[0, -1].argmax()))
    answer.put(generated[1:])


def request_copies(client, layers, read, written):
    """Request a copy of each layer, which starts once prefill has computed that layer."""
    source, destination = client.tensors("prefill"), client.tensors("decode")
    return [
        client.copy(
            source.select(f"layer.{n}", page=read),
            destination.select(page=written),
            tag=f"request-0/layer.{n}",
            when_ready=True,
        )
        for n in range(layers)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    *prompt, last = tokenizer(args.prompt).input_ids
    if not 0 < len(prompt) <= PAGES * PAGE_TOKENS:
        parser.error(f"the prompt must have from 2 to {PAGES * PAGE_TOKENS + 1} tokens")
    read, written = (random.sample(range(PAGES), -(-len(prompt) // PAGE_TOKENS)) for _ in range(2))
    spawn = multiprocessing.get_context("spawn")
    finished, answer = spawn.Event(), spawn.Queue()
    with tw.LocalCluster(Path(__file__).with_name("cluster.yaml")) as cluster:
        engines = (
            (prefill, (cluster.socket("trainer"), prompt, read, finished)),
            (decode, (cluster.socket("serve"), len(prompt), last, written, args.tokens, answer)),
        )
        processes = [spawn.Process(target=run, args=given, daemon=True) for run, given in engines]
        for process in processes:
            process.start()
        with tw.connect(cluster.socket("gateway")) as client:
            layers = AutoConfig.from_pretrained(MODEL).num_hidden_layers
            for copy in request_copies(client, layers, read, written):
                copy.wait(TIMEOUT)
        finished.set()
        tokens = answer.get(timeout=TIMEOUT)
        for process in processes:
            process.join(TIMEOUT)
    print(json.dumps({"text": tokenizer.decode(tokens), "tokens": tokens}))


if __name__ == "__main__":
    main()
