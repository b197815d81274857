# What the `script` provider plays in place of a model. {results} stands for the last step's tool results.

lead:
  - calls:
      - { tool: task, args: { agent: researcher, background: true, description: Research a table, prompt: "Option: table" } }
      - { tool: task, args: { agent: researcher, background: true, description: Research a broker, prompt: "Option: broker" } }
      - { tool: task, args: { agent: researcher, background: true, description: Research hosting, prompt: "Option: hosted" } }
  - calls: [{ tool: agent_await, args: { taskIds: [task_1, task_2, task_3] } }]
  - calls: [{ tool: task, args: { agent: researcher, taskId: task_1, description: Ask for the risk, prompt: What is its main risk? } }]
  - { delay: 500ms, text: "Use a database table: it is enough for the load and adds no system. Watch its vacuuming." }

researcher:
  - { when: table, calls: [{ tool: read_notes, args: { option: table } }] }
  - { when: broker, calls: [{ tool: read_notes, args: { option: broker } }] }
  - { when: hosted, calls: [{ tool: read_notes, args: { option: hosted } }] }
  - { when: "Option:", delay: 800ms, text: "{results}" }
  - { when: risk, delay: 400ms, text: Dead rows pile up unless the table is vacuumed often. }
