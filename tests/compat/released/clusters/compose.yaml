# cluster.yaml, with the addresses that docker-compose.yml gives each container.
nodes:
  trainer:
    devices: [cpu:0, cpu:1, cpu:2, cpu:3]
    networks:
      east: {bandwidth: 25Gbit, address: 10.201.1.10}
  gateway:
    devices: [cpu:0]
    networks:
      east: {bandwidth: 25Gbit, address: 10.201.1.11}
      west: {bandwidth: 10Gbit, address: 10.201.2.11}
  serve:
    devices: [cpu:0, cpu:1]
    networks:
      west: {bandwidth: 10Gbit, address: 10.201.2.12}
