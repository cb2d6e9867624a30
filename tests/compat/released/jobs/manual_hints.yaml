hints: {force_relays: [gateway], max_paths: 1, chunk_size: 1MiB}
