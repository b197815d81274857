apiVersion: apps/v1
kind: Deployment
metadata:
  name: retinue
  labels:
    app.kubernetes.io/name: retinue
spec:
  replicas: 2
  # Callers find a new pod through DNS, which may be cached this long. Until then the old pod has to stay.
  minReadySeconds: 30
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
  selector:
    matchLabels:
      app.kubernetes.io/name: retinue
  template:
    metadata:
      labels:
        app.kubernetes.io/name: retinue
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # 10 seconds of preStop, up to 130 for calls under way (--drain), then the last responses and telemetry.
      terminationGracePeriodSeconds: 160
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: retinue
      containers:
        - name: retinue
          image: retinue:0.1.0
          args: [serve]
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            - name: RETINUE_ROLE
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['app.kubernetes.io/component']" }
            - { name: RETINUE_LISTEN, value: "0.0.0.0:7700" }
            - { name: RETINUE_CONFIG, value: /etc/retinue/config/retinue.yaml }
            - { name: RETINUE_LOG_FORMAT, value: json }
            - { name: RETINUE_STORE, value: "https://retinue-store.$(NAMESPACE).svc:7700" }
            - { name: RETINUE_ORCHESTRATOR, value: "https://retinue-orchestrator.$(NAMESPACE).svc:7700" }
            - { name: RETINUE_APPROVALS, value: "https://retinue-approvals.$(NAMESPACE).svc:7700" }
            - { name: RETINUE_TLS_CERT, value: /etc/retinue/tls/tls.crt }
            - { name: RETINUE_TLS_KEY, value: /etc/retinue/tls/tls.key }
            - { name: RETINUE_TLS_CA, value: /etc/retinue/tls/ca.crt }
            - name: MESH_TOKEN
              valueFrom:
                secretKeyRef: { name: retinue-tokens, key: mesh }
            - name: SECOND_MESH_TOKEN
              valueFrom:
                secretKeyRef: { name: retinue-tokens, key: second-mesh, optional: true }
            - name: METRICS_TOKEN
              valueFrom:
                secretKeyRef: { name: retinue-tokens, key: metrics }
          ports:
            - { name: https, containerPort: 7700 }
          # The store listens only once it has migrated the schema.
          startupProbe:
            httpGet: { path: /health, port: https, scheme: HTTPS }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          # This tests nothing but the process, so an outage of the database restarts no running pod.
          livenessProbe:
            httpGet: { path: /health, port: https, scheme: HTTPS }
            periodSeconds: 10
            timeoutSeconds: 5
            # A minute, since on a busy node a restart only adds to the load.
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /ready, port: https, scheme: HTTPS }
            periodSeconds: 3
            timeoutSeconds: 3
          lifecycle:
            # The listener closes on SIGTERM, so the pod first has to leave its Service and DNS.
            preStop:
              sleep: { seconds: 10 }
          # docs/kubernetes.md has the measurements. No CPU limit: a throttled process renews its leases late.
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/retinue/config, readOnly: true }
            - { name: tls, mountPath: /etc/retinue/tls, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        # A worker's commands work in copies of workspaces here.
        - name: tmp
          emptyDir: {}
        - name: config
          configMap: { name: retinue-config }
        - name: tls
          secret: { secretName: retinue-tls, defaultMode: 0440 }
