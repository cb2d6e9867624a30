# See "Kubernetes" in docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensorway
resources: [namespace.yaml, coordinator.yaml, agent.yaml]
images:
  - name: tensorway
    newName: registry.example.com/tensorway  # where you pushed the Dockerfile's image
    newTag: "0.2.0"
