source:
  name: checkpoint
  devices: [trainer/cpu:0, trainer/cpu:1]
  load: hf://openai-community/gpt2
  layout: {"*": 0}
destinations:
  - name: replica-0
    devices: [serve/cpu:0, serve/cpu:1]
    layout: {"*.c_proj.weight": 0, "*.weight": 1, "*": replicate}
    dtype: bfloat16
    save: out/replica-0
