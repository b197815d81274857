apiVersion: v1
kind: Namespace
metadata:
  name: retinue
  labels:
    pod-security.kubernetes.io/enforce: restricted
    # Enforcement refuses only pods. This speaks up as soon as their Deployment is applied.
    pod-security.kubernetes.io/warn: restricted
