# Runs an agent on every node, without NVIDIA's runtime class.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: agent}
    patch: |
      - {op: remove, path: /spec/template/spec/runtimeClassName}
      - {op: remove, path: /spec/template/spec/nodeSelector}
      - {op: test, path: /spec/template/spec/containers/0/args/1, value: --require-gpu}
      - {op: remove, path: /spec/template/spec/containers/0/args/1}
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: agent}
      spec:
        template:
          spec:
            containers:
              - name: agent
                env:
                  - {name: NVIDIA_VISIBLE_DEVICES, $patch: delete}
