apiVersion: apps/v1
kind: Deployment
metadata:
  name: retinue
spec:
  # The autoscaler owns the count, and a number here would reset it at every apply.
  replicas: null
  # Workers pull their work, so nobody has to learn that one has come or is going.
  minReadySeconds: 0
  template:
    spec:
      containers:
        - name: retinue
          lifecycle: null
          env:
            - name: RETINUE_POOL
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['retinue/pool']" }
            - { name: RETINUE_SLOTS, value: "1000" }
          envFrom:
            - secretRef: { name: retinue-agent-secrets, optional: true }
          resources:
            requests: { cpu: 250m, memory: 320Mi }
            limits: { memory: 2Gi }
