# What the `script` provider plays in place of a model: each agent's replies, step by step.

lead:
  - calls:
      - { tool: task, args: { agent: reviewer, description: Weigh the cost, prompt: Weigh the cost. } }
      - { tool: task, args: { agent: reviewer, description: Weigh the risk, prompt: Weigh the risk. } }
      - { tool: task, args: { agent: reviewer, description: Weigh the benefit, prompt: Weigh the benefit. } }
  - { delay: 500ms, text: "Ship it to a tenth of the users first, and keep the old version ready." }

reviewer:
  - { when: cost, delay: 1s, text: "It takes two people about a week." }
  - { when: risk, delay: 2s, text: "A fault would reach every user at once." }
  - { when: benefit, delay: 3s, text: "It removes the step where most users give up." }
