lead:
  - calls: [{ tool: task, args: { agent: helper, prompt: Say where you run. } }]
  - { text: "The helper says: {results}" }

helper:
  - { delay: 1s, text: On a worker. }
