# Prometheus alert rules. docs/monitoring.md says how to load them.
# Every store reports the same figures about the database, so those take `max`; counters take `sum`.
groups:
  - name: retinue
    rules:
      - alert: RetinueRoleMissing
        # Workers are left out, since they may be scaled to none. One process with every role has `all`.
        expr: |
          (
            label_replace(absent(retinue_ready{role="store"} == 1), "role", "store", "", "")
            or label_replace(absent(retinue_ready{role="gateway"} == 1), "role", "gateway", "", "")
            or label_replace(absent(retinue_ready{role="orchestrator"} == 1), "role", "orchestrator", "", "")
            or label_replace(absent(retinue_ready{role="approvals"} == 1), "role", "approvals", "", "")
          ) unless on () retinue_ready{role="all"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No {{ $labels.role }} is up and ready."
          description: If the store is among those, look at it and at PostgreSQL first. Runs go on by themselves afterwards.

      - alert: RetinueProcessNotReady
        expr: retinue_ready == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is up but not ready."
          description: It cannot reach a store or, if it is one, the database.

      # A new run does not wait for a provider that cannot be reached, so the next alert alone would miss that.
      - alert: RetinueModelDown
        expr: |
          sum by (gen_ai_provider_name, gen_ai_request_model) (increase(retinue_model_errors_total[2m])) > 0
          unless
          sum by (gen_ai_provider_name, gen_ai_request_model)
            (increase(gen_ai_client_operation_duration_seconds_count{error_type=""}[2m])) > 0
        # Longer than the window, which one failed request would fill.
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "Every request to {{ $labels.gen_ai_provider_name }}/{{ $labels.gen_ai_request_model }} fails."
          description: Runs fall back, wait or fail. `retinue runs show` gives the provider's error.

      - alert: RetinueProviderOutage
        expr: max by (name) (retinue_tasks_waiting{kind="provider"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} task(s) wait for {{ $labels.name }} and its fallbacks."
          description: They fail when the provider's patience runs out, which is after 30 minutes by default.

      - alert: RetinueDependencyOutage
        expr: max by (kind, name) (retinue_tasks_waiting{kind!="provider"}) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} task(s) wait for the {{ $labels.kind }} {{ $labels.name }}."
          description: They fail when its patience runs out.

      - alert: RetinueModelErrors
        expr: |
          sum by (gen_ai_provider_name, gen_ai_request_model) (rate(retinue_model_errors_total[5m]))
            / sum by (gen_ai_provider_name, gen_ai_request_model) (rate(gen_ai_client_operation_duration_seconds_count[5m]))
            > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.gen_ai_provider_name }}/{{ $labels.gen_ai_request_model }} fail."
          description: Retries and fallbacks may be hiding this from users, at a cost in time.

      - alert: RetinueRunsFailing
        expr: |
          sum by (agent) (rate(retinue_runs_total{finish_reason="error"}[10m]))
            / sum by (agent) (rate(retinue_runs_total[10m]))
            > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the runs of {{ $labels.agent }} end with an error."
          description: "`retinue runs list --finish-reason error` lists them."

      - alert: RetinueToolErrors
        expr: |
          sum by (gen_ai_tool_name) (rate(retinue_tool_calls_total{error_type=~"TOOL_FAILED|TOOL_TIMEOUT"}[10m]))
            / sum by (gen_ai_tool_name) (rate(retinue_tool_calls_total[10m]))
            > 0.5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.gen_ai_tool_name }} fail or time out."
          description: A run's events have each call's error.

      - alert: RetinueQueueStalled
        expr: max by (role, pool) (retinue_queue_age_seconds) > 60
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "A task has waited {{ $value | humanizeDuration }} for the role {{ $labels.role }} {{ $labels.pool }}."
          description: Add processes or slots, or start one that knows the task's agent. With none, it fails after 10 minutes.

      - alert: RetinueLeasesLost
        # One crash loses many leases at once, so this counts the times and not the leases.
        expr: max(changes(retinue_leases_lost_total[30m])) >= 3
        labels: { severity: warning }
        annotations:
          summary: Orchestrators or workers keep dying, stalling or losing their store.
          description: Look for restarts, memory limits and CPU throttling.

      - alert: RetinueSlowCommits
        expr: histogram_quantile(0.95, sum by (le) (rate(retinue_commit_duration_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One commit in twenty takes over {{ $value | humanizeDuration }}.
          description: Every step waits for the database. Look at its disk, its CPU and its standby.

      - alert: RetinueWebhookBacklog
        expr: max by (webhook) (retinue_webhook_age_seconds) > 600
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "A delivery to the webhook {{ $labels.webhook }} has waited {{ $value | humanizeDuration }}."
          description: The log of the approvals service has the cause. Attempts end after three days.

      - alert: RetinueWebhookAbandoned
        expr: sum by (webhook) (increase(retinue_webhook_abandoned_total[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Deliveries to the webhook {{ $labels.webhook }} were given up."
          description: The log of the approvals service names each run.

      - alert: RetinueSpansDropped
        expr: sum(increase(retinue_spans_dropped_total[10m])) > 0
        for: 15m
        labels: { severity: info }
        annotations:
          summary: The trace collector keeps refusing spans, or is away.
          description: The logs of orchestrators and workers have the cause.
