apiVersion: v1
kind: Service
metadata:
  name: retinue
  labels:
    app.kubernetes.io/name: retinue
spec:
  # Callers balance over the pods themselves. A cluster IP would pin each HTTP/2 connection to one.
  clusterIP: None
  selector:
    app.kubernetes.io/name: retinue
  ports:
    - { name: https, port: 7700, targetPort: https }
