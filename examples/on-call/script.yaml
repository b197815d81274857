# What the `script` provider plays in place of a model. {results} stands for the last step's tool results.

lead:
  - delay: 300ms
    calls:
      - { tool: get_current_time, args: { timezone: UTC } }
      - { tool: list_alerts }
  - delay: 300ms
    calls:
      - { tool: task, args: { agent: payments-specialist, description: Find the cause, prompt: Why is payments failing? } }
  - { delay: 300ms, calls: [{ tool: roll_back, args: { service: payments, version: 2.3.9 } }] }
  - { delay: 500ms, text: "Payments began to fail with release 2.4.0, so I asked for a rollback: {results}" }

payments-specialist:
  - { delay: 300ms, calls: [{ tool: read_metrics, args: { service: payments } }] }
  - { delay: 600ms, text: "Errors rose from 0.2% to 31% with release 2.4.0. The last good release is 2.3.9." }
