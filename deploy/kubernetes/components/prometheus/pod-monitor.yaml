apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tensorway
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tensorway}
  podTargetLabels: [app.kubernetes.io/component]
  podMetricsEndpoints:
    - port: http
      authorization:
        credentials: {name: tensorway-metrics, key: token}
