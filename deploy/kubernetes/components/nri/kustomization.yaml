# With its NRI plugin, the GPU Operator has no runtime class, and gives GPUs to an annotated pod.
# Add "tensorway" to NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES in the operator's toolkit.env.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: agent}
    patch: |
      - {op: remove, path: /spec/template/spec/runtimeClassName}
      - op: add
        path: /spec/template/metadata/annotations
        value: {nvidia.cdi.k8s.io/container.agent: management.nvidia.com/gpu=all}
