# The calling deployment. Its sub-agent runs on the server of operations.yaml, whose approvals are decided here.

providers:
  demo: { api: script, file: script.yaml }

agents:
  lead:
    model: demo/script
    instructions: Have the operator deploy releases, and tell the user what happened.
    subagents: [operator]

  operator:
    description: Deploys a version to production
    remote: { url: "http://127.0.0.1:7701/agents/operator", token_env: OPERATIONS_KEY }
