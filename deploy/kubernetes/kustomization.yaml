# See "Kubernetes" in docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensorway
resources: [namespace.yaml, coordinator.yaml, agent.yaml]
components:
  # - components/rdma  # InfiniBand or RoCE
  # - components/prometheus  # a PodMonitor for every daemon
  # - components/nri  # a GPU Operator with cdi.nriPluginEnabled
  # - components/no-gpu  # host memory only
images:
  - name: tensorway
    newName: registry.example.com/tensorway  # where you pushed the Dockerfile's image
    newTag: "0.2.0"
