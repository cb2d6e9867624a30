apiVersion: v1
kind: Namespace
metadata:
  name: tensorway
  labels:
    # Agents use the host's network, PID and IPC namespaces, and one of its folders.
    pod-security.kubernetes.io/enforce: privileged
