# What the `script` provider plays in place of a model. {results} stands for the last step's tool results.

lead:
  - calls: [{ tool: task, args: { agent: operator, description: Deploy the release, prompt: Deploy version 2.4.0. } }]
  - text: "{results}"

operator:
  - calls: [{ tool: deploy, args: { version: 2.4.0 } }]
  - text: "Version 2.4.0: {results}"
