# A lead sends one investigator to each service. They work in parallel, and each reads a log with a tool.

providers:
  demo: { api: script, file: script.yaml }

tools:
  read_log:
    description: Returns the recent log of one service
    input:
      type: object
      properties:
        service: { type: string, enum: [web, payments, database] }
      required: [service]
      additionalProperties: false
    command: [sh, read-log.sh]
    read_only: true

agents:
  lead:
    model: demo/script
    instructions: |
      You find the cause of incidents in a shop with three services: web, payments and database.
      Send one investigator to each service, all at once. Then give the cause and the fix in a few sentences.
    subagents: [investigator]

  investigator:
    model: demo/script
    description: Reads the log of one service and reports what is wrong
    instructions: Read the log of the service that you are given, and report in one or two sentences.
    tools: [read_log]
