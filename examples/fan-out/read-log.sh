# The arguments arrive on stdin as {"service":"web"}, already checked against the tool's schema.
cat "logs/$(cut -d '"' -f 4).log"
