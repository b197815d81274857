# A coding team. Its agents share the files of one workspace, on whichever workers they run, and
# test them in a sandbox.

providers:
  demo: { api: script, file: script.yaml }

tools:
  shell:
    description: Runs a shell command in the workspace, with no network
    input:
      type: object
      properties:
        command: { type: string }
      required: [command]
    # The arguments come as JSON on stdin.
    command: { run: [sh, -c, "jq -r .command | sh"], sandbox: true }

agents:
  lead:
    model: demo/script
    instructions: Write the tests first. Give each function to a coder, then run all the tests.
    workspace: true
    tools: [shell]
    subagents: [coder]

  coder:
    model: demo/script
    description: Makes one function pass its test
    instructions: Change only the function that you are given, and run its test.
    workspace: true
    tools: [shell]
