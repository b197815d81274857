apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: default-deny
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
# Every role looks up names and calls the store.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: retinue-common
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: retinue }
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: kube-system }
          podSelector:
            matchLabels: { k8s-app: kube-dns }
      ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    - to:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: retinue, app.kubernetes.io/component: store }
      ports: [{ port: 7700 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: retinue-gateway
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: retinue, app.kubernetes.io/component: gateway }
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{ port: 7700 }]
  egress:
    - to:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: retinue }
            matchExpressions:
              - { key: app.kubernetes.io/component, operator: In, values: [orchestrator, approvals] }
      ports: [{ port: 7700 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: retinue-behind-gateway
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: retinue }
    matchExpressions:
      - { key: app.kubernetes.io/component, operator: In, values: [orchestrator, approvals] }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: retinue, app.kubernetes.io/component: gateway }
      ports: [{ port: 7700 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: retinue-store
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: retinue, app.kubernetes.io/component: store }
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: retinue }
      ports: [{ port: 7700 }]
  egress:
    # The database. No other role may use this port.
    - ports: [{ port: 5432 }]
---
# Models, tools, webhooks and OIDC keys. Link-local addresses are left out, because clouds serve credentials there.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: retinue-https
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: retinue }
    matchExpressions:
      - { key: app.kubernetes.io/component, operator: NotIn, values: [store] }
  policyTypes: [Egress]
  egress:
    - to:
        - ipBlock: { cidr: 0.0.0.0/0, except: [169.254.0.0/16] }
      ports: [{ port: 443 }]
---
# Scrapes from, and OTLP to, a namespace that has been given this label.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: retinue-monitoring
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: retinue }
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: { retinue/monitoring: "true" }
      ports: [{ port: 7700 }]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: { retinue/monitoring: "true" }
      ports: [{ port: 4317 }, { port: 4318 }]
