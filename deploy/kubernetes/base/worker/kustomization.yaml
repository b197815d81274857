apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../process
  - autoscaler.yaml
nameSuffix: -worker
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/component: worker
      retinue/pool: default
patches:
  - path: deployment.yaml
