# yaml-language-server: $schema=./retinue.schema.json

# A lead with one sub-agent. Their replies are played from script.yaml, so this runs without a key.
# For a real model, pass --model openai/gpt-6.1-terra, or write it as each agent's `model` below.

providers:
  demo: { api: script, file: script.yaml }

agents:
  lead:
    model: demo/script
    instructions: Have one reviewer argue for the user's idea and another against it, then give your advice.
    subagents: [reviewer]

  reviewer:
    model: demo/script
    description: Argues one side of a question
    instructions: Argue the side that you are given, in one sentence.
