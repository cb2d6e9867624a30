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
      # Tensor bytes should use the node's own NICs, not the overlay network.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # CUDA IPC needs the agent and its clients to share the IPC and PID namespaces.
      hostIPC: true
      hostPID: true
      # Since 25.10, the GPU Operator does not make NVIDIA's runtime the default, and no other
      # runtime reads NVIDIA_VISIBLE_DEVICES.
      runtimeClassName: nvidia
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet creates a hostPath folder as root, so this gives it to the agent's user.
        # Remove it if your nodes already have the folder, with that owner.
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
            - --require-gpu
            - --name=$(NODE_NAME)
            - --address=$(NODE_IP)
            - --socket-group=10001
            - --data-dir=/data
            - --http=$(NODE_IP):7451
          ports:
            - {name: http, containerPort: 7451}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: TENSORWAY_COORDINATOR, value: "coordinator:7450"}
            - {name: TENSORWAY_AGENT, value: /run/tensorway/agent.sock}
            - {name: TENSORWAY_TOKEN_FILE, value: /etc/tensorway/token}
            - name: TENSORWAY_METRICS_TOKEN
              valueFrom: {secretKeyRef: {name: tensorway-metrics, key: token, optional: true}}
            - {name: HF_HOME, value: /data/.huggingface}
            # The agent sees every GPU but requests none, so all of them stay free for workloads.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            - {name: HOME, value: /tmp}
          # `kubectl describe pod` then shows why an agent refused to start.
          terminationMessagePolicy: FallbackToLogsOnError
          # An agent is live even while it waits for the coordinator, and ready once clients can
          # connect.
          livenessProbe:
            httpGet: {port: http, path: /healthz}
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
        # Jobs load and save here. Replace it with the volume that holds your checkpoints.
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
