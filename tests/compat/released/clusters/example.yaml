# Two networks. `trainer` and `serve` share none, so everything crosses `gateway`.
registers: {count: 4, size: 8MiB}
nodes:
  trainer:
    devices: [cpu:0, cpu:1, cpu:2, cpu:3]
    networks: {east: 25Gbit}
  gateway:
    devices: [cpu:0]
    networks: {east: 25Gbit, west: 10Gbit}
  serve:
    devices: [cpu:0, cpu:1]
    networks: {west: 10Gbit}
