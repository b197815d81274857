# A lead starts three researchers in the background, two at a time, awaits them, and asks one a follow-up.

providers:
  demo: { api: script, file: script.yaml }

tools:
  read_notes:
    description: Returns the team's notes on one way to run a job queue
    input:
      type: object
      properties:
        option: { type: string, enum: [table, broker, hosted] }
      required: [option]
      additionalProperties: false
    command: [sh, read-notes.sh]
    read_only: true

agents:
  lead:
    model: demo/script
    instructions: |
      You advise on how to run a job queue: as a database table, on a broker, or on a hosted service.
      Research each option in a background task and await them all. Resume the task of the best option to ask
      for its main risk, then recommend one.
    subagents: [researcher]
    subagent_options: { max_concurrent: 2 }
    limits: { max_tokens: 200000, max_duration: 10m }

  researcher:
    model: demo/script
    description: Reads the notes on one option and sums them up
    instructions: Read the notes on the option that you are given, and answer in one sentence.
    tools: [read_notes]
