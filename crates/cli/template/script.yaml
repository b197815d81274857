# What the `script` provider plays in place of a model: each agent's replies, step by step.

lead:
  - calls:
      - { tool: task, args: { agent: reviewer, description: Argue for it, prompt: Argue in favour. } }
      - { tool: task, args: { agent: reviewer, description: Argue against it, prompt: Argue against. } }
  - { delay: 400ms, text: "Try it on something small first, and decide by what you measure." }

reviewer:
  - { when: favour, delay: 600ms, text: "It costs little to try, and waiting teaches nothing." }
  - { when: against, delay: 900ms, text: "It adds one more thing to keep running." }
