# Stands in for a payment provider: it moves no money, and confirms the arguments that it was given.
printf 'Refunded %s\n' "$(cat)"
