# A support desk: triage hands the conversation to billing, and a refund over 20 waits for a person.

providers:
  demo: { api: script, file: script.yaml }

tools:
  list_charges:
    description: Lists the customer's recent charges
    command: [cat, charges.json]
    read_only: true

  refund:
    description: Refunds one charge
    input:
      type: object
      properties:
        charge: { type: string }
        amount: { type: number, exclusiveMinimum: 0 }
      required: [charge, amount]
    command: [sh, refund.sh]
    needs_approval: "args.amount > 20"

agents:
  triage:
    model: demo/script
    description: Sends the customer to the right desk
    instructions: Hand questions about charges and refunds to billing. Answer anything else yourself.
    handoffs: [billing]

  billing:
    model: demo/script
    description: Handles charges and refunds
    instructions: Look the charges up and refund any duplicate. Hand anything that is not about billing back to triage.
    tools: [list_charges, refund]
    handoffs: [triage]
