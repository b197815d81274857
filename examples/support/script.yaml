# What the `script` provider plays in place of a model. {results} stands for the last step's tool results.

triage:
  - { delay: 300ms, calls: [{ tool: transfer_to_billing, args: { reason: a duplicate charge } }] }

billing:
  - { delay: 300ms, calls: [{ tool: list_charges }] }
  - { delay: 300ms, calls: [{ tool: refund, args: { charge: ch_102, amount: 49 } }] }
  - { delay: 500ms, text: "You were charged twice on 1 January. I asked for a refund of the second charge: {results}" }
