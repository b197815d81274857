# A task that waits for a model uses no CPU, so this can miss a backlog. The KEDA overlay scales on the queue.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: retinue
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: retinue }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 80 }
