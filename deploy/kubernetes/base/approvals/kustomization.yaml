apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../process
nameSuffix: -approvals
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/component: approvals
patches:
  - path: deployment.yaml
