apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../process
nameSuffix: -store
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/component: store
patches:
  - path: deployment.yaml
