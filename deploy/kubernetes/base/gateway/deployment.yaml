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
            # Optional, because a configuration may have OIDC alone.
            - secretRef: { name: retinue-api-keys, optional: true }
