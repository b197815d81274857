# The five services. The database and the Secrets come from outside: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: retinue
resources:
  - namespace.yaml
  - network-policies.yaml
  - gateway
  - orchestrator
  - worker
  - approvals
  - store
configMapGenerator:
  # Its name carries a hash of its content, so a change rolls the pods.
  - name: retinue-config
    files: [retinue.yaml, script.yaml]
