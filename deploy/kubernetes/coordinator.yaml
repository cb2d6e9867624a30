apiVersion: apps/v1
kind: Deployment
metadata:
  name: coordinator
spec:
  # Two coordinators must never run at once, because they would split the agents between them. It
  # needs no storage, because the agents report their sets again after a restart.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: tensorway, app.kubernetes.io/component: coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tensorway, app.kubernetes.io/component: coordinator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: tensorway
          args: [coordinator, "--listen=0.0.0.0:7450", "--http=0.0.0.0:7452"]
          env:
            - {name: TENSORWAY_TOKEN_FILE, value: /etc/tensorway/token}
            - name: TENSORWAY_METRICS_TOKEN
              valueFrom: {secretKeyRef: {name: tensorway-metrics, key: token, optional: true}}
          ports:
            - {name: grpc, containerPort: 7450}
            - {name: http, containerPort: 7452}
          # Kubernetes's gRPC probes cannot use TLS. These work with or without it.
          startupProbe: {tcpSocket: {port: grpc}, periodSeconds: 1, failureThreshold: 60}
          readinessProbe: {tcpSocket: {port: grpc}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {port: http, path: /healthz}, timeoutSeconds: 5}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /etc/tensorway, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: token, secret: {secretName: tensorway-token, defaultMode: 0440}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  selector: {app.kubernetes.io/name: tensorway, app.kubernetes.io/component: coordinator}
  ports:
    - {name: grpc, port: 7450, targetPort: grpc}
    - {name: http, port: 7452, targetPort: http}
