# What the `script` provider plays in place of a model: each agent's replies, step by step.

lead:
  - delay: 500ms
    calls:
      - { tool: task, args: { agent: investigator, description: Check the web tier, prompt: Check the web service. } }
      - { tool: task, args: { agent: investigator, description: Check payments, prompt: Check the payments service. } }
      - { tool: task, args: { agent: investigator, description: Check the database, prompt: Check the database service. } }
  - delay: 1s
    text: >-
      Checkout is slow because migration 0042 dropped the index charges_by_customer at 14:02. Every charge now scans
      4.1 million rows, which exhausts the payments connection pool and times out the web tier. Recreate the index.

investigator:
  - { when: web, delay: 300ms, calls: [{ tool: read_log, args: { service: web } }] }
  - { when: web, delay: 900ms, text: "Since 14:03 checkout spends 8 seconds waiting for payments, and some requests time out." }

  - { when: payments, delay: 500ms, calls: [{ tool: read_log, args: { service: payments } }] }
  - { when: payments, delay: 1200ms, text: "The connection pool has been exhausted since 14:03, because storing a charge takes 8 seconds." }

  - { when: database, delay: 400ms, calls: [{ tool: read_log, args: { service: database } }] }
  - { when: database, delay: 1800ms, text: "Migration 0042 dropped charges_by_customer at 14:02, and queries on charges now scan the table." }
