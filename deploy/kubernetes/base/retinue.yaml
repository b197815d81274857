# A scripted team, so that a new installation can be tried without a provider's key. Keep `auth` when you replace it.

auth:
  mesh_token_env: MESH_TOKEN
  metrics_token_env: METRICS_TOKEN
  api_keys:
    admin: { key_env: ADMIN_KEY, scopes: [run, inspect, approve, admin] }

providers:
  demo: { api: script, file: script.yaml }

agents:
  lead:
    model: demo/script
    instructions: Give the user's request to the helper, and pass on its answer.
    subagents: [helper]

  helper:
    model: demo/script
    description: Answers one request
