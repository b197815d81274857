apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../process
nameSuffix: -gateway
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/component: gateway
patches:
  - path: deployment.yaml
  # Outside callers get one address.
  - target: { kind: Service }
    patch: |
      - { op: remove, path: /spec/clusterIP }
