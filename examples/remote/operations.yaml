# The remote deployment. It owns the deploy tool, and asks for a key.

auth:
  api_keys:
    release-desk: { key_env: OPERATIONS_KEY, scopes: [run, approve] }

providers:
  demo: { api: script, file: script.yaml }

tools:
  deploy:
    description: Deploys one version to production
    input: { type: object, properties: { version: { type: string } }, required: [version] }
    command: [echo, Deployed.]
    needs_approval: always

agents:
  operator:
    model: demo/script
    instructions: Deploy the version that you are asked to, and report what happened.
    tools: [deploy]
