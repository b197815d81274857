apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../process
nameSuffix: -orchestrator
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/component: orchestrator
patches:
  - path: deployment.yaml
