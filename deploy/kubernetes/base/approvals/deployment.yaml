apiVersion: apps/v1
kind: Deployment
metadata:
  name: retinue
spec:
  template:
    spec:
      containers:
        - name: retinue
          envFrom:
            - secretRef: { name: retinue-webhook-secrets, optional: true }
          resources:
            requests: { cpu: 100m, memory: 32Mi }
            limits: { memory: 512Mi }
