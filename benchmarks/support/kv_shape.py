"""The shape of Llama-3.1-8B's KV cache, which the benchmarks of KV pages use.

It has 32 layers of keys and values, 8 KV heads of 128 bfloat16 numbers, and pages of 16 tokens.
One page of every layer comes to 2 MiB.
"""

LAYERS, HEADS, TOKENS, HEAD_DIM = 32, 8, 16, 128
PAGE_BYTES = LAYERS * 2 * HEADS * TOKENS * HEAD_DIM * 2
DIMS = ("kv", "page", "head", "token", "dim")
