apiVersion: apps/v1
kind: Deployment
metadata:
  name: retinue
spec:
  template:
    spec:
      containers:
        - name: retinue
          env:
            - name: RETINUE_DATABASE
              valueFrom:
                secretKeyRef: { name: retinue-database, key: url }
            # An `sslmode` in the URL overrides this.
            - { name: PGSSLMODE, value: verify-full }
          resources:
            requests: { cpu: 250m, memory: 128Mi }
            limits: { memory: 2Gi }
          volumeMounts:
            - { name: database-authority, mountPath: /etc/retinue/database, readOnly: true }
      volumes:
        - name: database-authority
          secret:
            secretName: retinue-database
            optional: true
            items: [{ key: ca.crt, path: ca.crt }]
