registers: {count: 4, size: 8MiB}
nodes:
  trainer:
    devices: [cpu:0, cpu:1]
    networks: {east: 25Gbit}
  gateway:
    devices: [cpu:0]
    networks:
      east: {bandwidth: 25Gbit, address: 10.1.0.2}
      west: {bandwidth: 10Gbit, address: 10.2.0.2}
    registers: {count: 2, size: 1MiB}
  serve:
    devices: [cpu:0, cpu:1]
    networks: {west: 10Gbit}
uplinks: []
