apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tensorway, app.kubernetes.io/component: agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tensorway, app.kubernetes.io/component: agent}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Tensor bytes use the node's own NICs, not the overlay.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # CUDA IPC needs the agent and its clients to share both.
      hostIPC: true
      hostPID: true
      # runtimeClassName: nvidia  # unless NVIDIA's runtime is the nodes' default
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes a hostPath as root. Drop this where nodes come with the folder.
        - name: own-socket-folder
          image: tensorway
          command: [chown, "10001:10001", /run/tensorway]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/tensorway}
      containers:
        - name: agent
          image: tensorway
          args:
            - agent
            - --name=$(NODE_NAME)
            - --address=$(NODE_IP)
            - --socket-group=10001
            - --data-dir=/data
            - --http=127.0.0.1:7451
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: TENSORWAY_COORDINATOR, value: "coordinator:7450"}
            - {name: TENSORWAY_AGENT, value: /run/tensorway/agent.sock}
            - {name: TENSORWAY_TOKEN_FILE, value: /etc/tensorway/token}
            - {name: HF_HOME, value: /data/.huggingface}
            # It sees every GPU and requests none, so all stay free for workloads.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            - {name: HOME, value: /tmp}
          # An agent serves no gRPC. It lives while it waits for the coordinator, and is ready
          # once it admits clients.
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 7451, path: /healthz}
            initialDelaySeconds: 15
            timeoutSeconds: 5
          readinessProbe:
            exec:
              command: [python, -c, "import tensorway; tensorway.connect(timeout=5).close()"]
            periodSeconds: 15
            timeoutSeconds: 15
          resources:
            requests: {cpu: "2", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/tensorway}
            - {name: token, mountPath: /etc/tensorway, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: socket, hostPath: {path: /run/tensorway, type: DirectoryOrCreate}}
        - {name: token, secret: {secretName: tensorway-token, defaultMode: 0440}}
        - {name: data, emptyDir: {}}  # jobs load and save here: mount your checkpoints instead
        - {name: tmp, emptyDir: {}}
