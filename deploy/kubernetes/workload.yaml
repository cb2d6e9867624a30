# An example pod, with the settings that it needs to reach its node's agent. It needs no token.
apiVersion: v1
kind: Pod
metadata:
  name: workload
  namespace: tensorway
spec:
  restartPolicy: Never
  # CUDA IPC needs these two. A pod with only host tensors needs neither.
  hostIPC: true
  hostPID: true
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    supplementalGroups: [10001]  # the socket's group
  containers:
    - name: workload
      image: registry.example.com/tensorway:0.2.0  # any image with tensorway installed
      command:
        - python
        - -c
        - |
          import numpy as np
          import tensorway as tw

          with tw.connect() as client:
              ours, theirs = np.zeros(4), np.zeros(4)
              with client.attach("example", {"w": ours}).write(version=1):
                  ours += 7
              client.attach("example-copy", {"w": theirs}).pull("example").wait(timeout=60)
              print(client.node, theirs)
      env:
        - {name: TENSORWAY_AGENT, value: /run/tensorway/agent.sock}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        # Mount the folder rather than the socket, because a restarted agent creates a new socket.
        - {name: socket, mountPath: /run/tensorway, readOnly: true}
  volumes:
    - {name: socket, hostPath: {path: /run/tensorway, type: Directory}}
