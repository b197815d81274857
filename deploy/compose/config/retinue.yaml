# Every service reads this file, and is given only the secrets that its role uses.

auth:
  api_keys:
    operator: { key_env: RETINUE_API_KEY, scopes: [run, inspect, approve, admin] }
  mesh_token_env: RETINUE_MESH_TOKEN
  metrics_token_env: RETINUE_METRICS_TOKEN

# The replies are played from script.yaml, so the stack runs without a model key.
providers:
  demo: { api: script, file: script.yaml }

agents:
  lead:
    model: demo/script
    instructions: Have three reviewers weigh the plan's cost, risk and benefit, all at once. Then give your advice.
    subagents: [reviewer]

  reviewer:
    model: demo/script
    description: Weighs one side of a plan
    instructions: Weigh the side of the plan that you are given, in one sentence.
