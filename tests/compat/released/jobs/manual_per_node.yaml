destinations:
  - name: replica            # replica-serve-0, replica-serve-1, ...
    nodes: "serve-*"
    devices: [cpu:0, cpu:1]  # default: the node's GPUs, or else all its devices
    layout: {"*": 0}
    save_model: models/{node}
