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
            - secretRef: { name: retinue-agent-secrets, optional: true }
          resources:
            requests: { cpu: 250m, memory: 512Mi }
            limits: { memory: 2Gi }
