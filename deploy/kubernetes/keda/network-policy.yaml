apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: retinue-keda
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: retinue, app.kubernetes.io/component: store }
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: keda }
      ports: [{ port: 7700 }]
