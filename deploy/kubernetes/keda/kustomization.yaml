# The base, with workers scaled by their queue and not by CPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: retinue
resources:
  - ../base
  - scaled-object.yaml
  - network-policy.yaml
patches:
  # KEDA makes its own, and two would fight.
  - patch: |
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata:
        name: retinue-worker
        namespace: retinue
