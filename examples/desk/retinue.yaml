# A support desk behind one key. Each customer has their own sessions and notes, and a reviewer
# sees whose refund they decide.

providers:
  demo: { api: script, file: script.yaml }

auth:
  api_keys:
    shop: { key_env: SHOP_KEY }
    reviewer: { key_env: REVIEWER_KEY, scopes: [approve], roles: [refunds] }

tools:
  refund:
    description: Refunds an invoice to the customer
    input:
      type: object
      properties:
        invoice: { type: string }
        amount: { type: number, exclusiveMinimum: 0 }
      required: [invoice, amount]
    # The customer comes from the start of the run, so the model cannot name another.
    command: { run: [sh, refund.sh], plain_env: [RETINUE_USER] }
    approval_roles: [refunds]

agents:
  desk:
    model: demo/script
    instructions: You work at a shop's support desk. Check the invoice before you ask for a refund.
    instructions_template: "The customer is {{ user }}. Today is {{ date }}."
    tools: [refund]
    memory:
      customer: { scope: user, description: How this customer wants to be served }
