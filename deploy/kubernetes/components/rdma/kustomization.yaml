# Gives agents the node's InfiniBand or RoCE devices, through the RDMA shared device plugin.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: agent}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --require-rdma}
      # Use the resource's name from your plugin's configuration.
      - op: add
        path: /spec/template/spec/containers/0/resources/limits
        value: {rdma/rdma_shared_device_a: 1}
  # RDMA locks memory. A pod cannot set ulimits, and only root keeps an added capability. Remove
  # this patch if your container runtime has no limit on locked memory (LimitMEMLOCK=infinity).
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: agent}
      spec:
        template:
          spec:
            initContainers:
              - {name: own-socket-folder, command: [chown, "0:10001", /run/tensorway]}
            containers:
              - name: agent
                securityContext:
                  runAsNonRoot: false
                  runAsUser: 0
                  capabilities: {add: [IPC_LOCK]}
