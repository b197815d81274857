apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: retinue
spec:
  maxUnavailable: 1
  # While the database is away no store is ready, and that should not keep a node from draining.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: retinue
