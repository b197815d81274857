apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: retinue-worker
spec:
  scaleTargetRef: { name: retinue-worker }
  minReplicaCount: 2
  maxReplicaCount: 20
  triggers:
    # Running tasks count as well as runnable ones, or workers would be taken away as soon as they caught up.
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: https://retinue-store.retinue.svc:7700/demand/default
        valueLocation: tasks
        # Tasks for each worker: half of its RETINUE_SLOTS, which leaves room while new pods start.
        targetValue: "500"
        authMode: bearer,tls
      authenticationRef: { name: retinue-store }
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: retinue-store
spec:
  secretTargetRef:
    - { parameter: token, name: retinue-tokens, key: metrics }
    # KEDA reads `ca` only in its `tls` mode, which demands a certificate and key. The store asks for neither.
    - { parameter: ca, name: retinue-tls, key: ca.crt }
    - { parameter: cert, name: retinue-tls, key: tls.crt }
    - { parameter: key, name: retinue-tls, key: tls.key }
