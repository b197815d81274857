# A valid configuration with every kind of map and every choice among words, at which test_schema.py probes the reader.

agent_folders: []
skill_folders: []
providers:
  local: { api: openai-chat, base_url: "http://127.0.0.1:8080/v1", headers: { X-Team: shop }, max_retries: 0 }
  openai: { api_key_file: key.txt, idle_timeout: 1h 30m, structured_output: false, max_concurrent: 1 }
  anthropic: { patience: 0s, requests_per_minute: 50, tokens_per_minute: 30000, accepts: [text, pdf] }
  azure:
    api: openai-responses
    base_url: "http://127.0.0.1:8083/openai/v1"
    headers_env: { api-key: AZURE_KEY }
    headers_file: { X-Proxy-Key: proxy.txt }
  demo: { api: script, file: script.yaml }
prices:
  local/large: { input: 1.25, output: 10, cached_input: 0, cache_write: 2 }
auth:
  mesh_token_env: MESH_TOKEN
  metrics_token_file: metrics.txt
  api_keys:
    shop: { key_env: SHOP_KEY, tenant: acme, scopes: [run], roles: [finance] }
    shop-next: { key_file: shop.txt, principal: shop, tenant: acme, scopes: [run, inspect], agents: [lead] }
  oidc:
    corp: { issuer: "https://login.example.com", audience: retinue, tenant_claim: org, roles_claim: a.b, agents: [] }
    backends: { issuer: "https://services.example.com", audience: [retinue, agents], names_users: true, scopes: [run] }
spending_caps:
  users: { for: user, per: day, tenant: example.com, max_tokens: 100000 }
webhooks:
  desk: { url: "http://127.0.0.1:8081", secret_env: HOOK_SECRET, events: [run.done] }
extensions:
  ops: { url: "http://127.0.0.1:50051", timeout: 500ms, tools: { roll.back: { needs_approval: once } } }
  other: { url_env: OTHER_URL, patience: 5m }
mcp_servers:
  time: { command: [mcp-server-time], trust_annotations: true, isolation: session, max_instances: 8, idle_timeout: 1m }
  tickets: { http: { url: "http://127.0.0.1:8082/mcp" }, approval_roles: [finance], approval_expires: 2 days }
  wiki: { http: { url: "http://127.0.0.1:8084/mcp", headers_env: { Authorization: WIKI_LOGIN } }, max_concurrent: 1 }
  notes: { command: [mcp-server-notes], optional: true, tools: { search: { patience: 0s } } }
tools:
  find: { http: { url: "http://127.0.0.1:8081", token_env: TOKEN }, needs_approval: { extension: ops/risky } }
  look: { http: { url: "http://127.0.0.1:8081", headers_file: { X-Api-Key: look.txt } } }
  count: { command: { run: [wc], env: [LANG], sandbox: true, read: [a.csv] }, needs_approval: true, caller: false }
  build: { command: { run: [make], workspace: true } }
  pay: { command: { run: [pay], plain_env: [REGION] }, self_approval: false }
  page: { extension: ops/page, input: { properties: { to: { type: string } } }, idempotent: true }
  paste: { caller: true, read_only: true }
  ask: { delegate: critic }
  review: { delegate: { agent: critic, context: full-history, max_steps: 2, max_depth: 32 } }
agents:
  lead:
    model: local/large
    entry: true
    workspace: true
    caller_tools: true
    fallback_models: [openai/gpt-6.1-terra]
    temperature: 0.5
    max_output_tokens: 100
    reasoning: high
    tool_choice: find
    model_options: { top_p: 0.9, stream_options: null }
    hosted_tools: [web_search, { type: file_search }]
    context_window: 1000
    memory: { tastes: { scope: tenant, items: 0 } }
    tools: [find, time/*]
    subagents: { catalog: ops/specialists }
    instructions_template: { extension: ops/brief }
    subagent_options: { max_concurrent: 1, await_background_on_finish: true }
    max_subagent_depth: 1
    max_handoffs: 1
    limits: { max_tokens: 1000000000000, max_duration: 1.5h }
    output: { type: object }
    approve: "tool == 'find'"
    permissions: [{ tool: [find, "drop_*"], when: "args.id == 1", action: deny }]
    permission_mode: plan
    on_agent_drift: error
    hooks: { before_tool: [ops/audit], on_run_end: ops/bill }
    guardrails:
      - { on: input, max_length: 10, truncate: true }
      - { on: [output, tool], tools: find, regex: "[0-9]+", replace: "" }
      - { on: tool, block_when: false, message: Never. }
      - { on: output, extension: ops/moderate }
    handoffs:
      - critic
      - { agent: billing, tool_name: to_billing, input_filter: last_user_message, enabled: true }
      - { agent: legal, description: Escalates, input_filter: { extension: ops/redact }, on_handoff: ops/notify }
  critic: { model: demo/script, description: Finds weak points, reasoning: { effort: low }, subagents: [operator] }
  billing: { model: demo/script, description: Handles charges }
  legal: { model: demo/script, instructions_template: "Serve {{ user }}." }
  operator:
    description: Deploys
    pool: outside
    remote: { url: "http://127.0.0.1:7701/agents/operator", protocol: a2a, timeout: 1h, headers_env: { X-Key: KEY } }
