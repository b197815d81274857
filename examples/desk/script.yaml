# What the `script` provider plays in place of a model. {results} stands for the last step's tool results.

desk:
  - when: invoice
    calls:
      - { tool: remember_customer, args: { text: Wants refunds and not replacements } }
  - when: invoice
    calls:
      - { tool: refund, args: { invoice: "1042", amount: 49 } }
  - { when: invoice, text: "I am sorry about the kettle. {results}" }

  - { when: notes, calls: [{ tool: recall_customer }] }
  - { when: notes, text: "What I have noted: {results}" }
