# An on-call lead asks a specialist from a catalog, then rolls a service back once a person approves.
# Its tools, hook and catalog are in ops.py; the clock is a real MCP server.

providers:
  demo: { api: script, file: script.yaml }

extensions:
  ops:
    url: "http://127.0.0.1:50051"
    tools:
      roll_back: { needs_approval: always }

mcp_servers:
  time:
    command: [mcp-server-time, --local-timezone, UTC]
    tools:
      get_current_time: { read_only: true }

agents:
  lead:
    model: demo/script
    instructions: |
      You are on call for a shop. Note the time and list the alerts. Ask the specialist of each alerting service for
      the cause. If it is a release, roll it back. Then say what happened and what you did.
    tools: [ops/list_alerts, ops/roll_back, time/get_current_time]
    subagents: { catalog: ops/specialists }
    hooks: { before_tool: [ops/audit] }
