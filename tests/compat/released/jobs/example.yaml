# A real model, from four row shards (as FSDP holds it) to two-way tensor parallel.
source:
  name: checkpoint
  devices: [trainer/cpu:0, trainer/cpu:1, trainer/cpu:2, trainer/cpu:3]
  load: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  layout: {"*": 0}
destinations:
  - name: replica
    devices: [serve/cpu:0, serve/cpu:1]
    layout:
      "*.o_proj.weight": 1
      "*.down_proj.weight": 1
      "*norm.weight": replicate
      "*": 0
    # save: out/replica
