# What the `script` provider plays in place of a model. {results} stands for the last step's tool results.

lead:
  - calls:
      - tool: write_file
        args:
          path: money.sh
          content: |
            add_tax() { echo TODO; }
            discount() { echo TODO; }
      - tool: write_file
        args:
          path: test.sh
          content: |
            . ./money.sh
            sleep 1 # as long as a small suite takes
            mkdir -p reports
            [ "$($1 100)" = "$2" ] && echo "$1 passes" | tee -a "reports/$1.txt"
      - { tool: task, args: { agent: coder, prompt: Make add_tax in money.sh add 20% } }
      - { tool: task, args: { agent: coder, prompt: Make discount in money.sh take 10% off } }
  - calls:
      - { tool: shell, args: { command: ". ./money.sh; echo 100 becomes $(add_tax $(discount 100))." } }
  - text: "Both functions pass their tests, and {results}"

coder:
  - when: add_tax
    calls:
      - tool: edit_file
        args: { path: money.sh, old_text: "add_tax() { echo TODO; }", new_text: "add_tax() { echo $(($1 * 120 / 100)); }" }
      - { tool: shell, args: { command: sh test.sh add_tax 120 } }
  - when: discount
    calls:
      - tool: edit_file
        args: { path: money.sh, old_text: "discount() { echo TODO; }", new_text: "discount() { echo $(($1 * 90 / 100)); }" }
      - { tool: shell, args: { command: sh test.sh discount 90 } }
  - text: "{results}"
