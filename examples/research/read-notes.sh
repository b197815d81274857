# The arguments arrive on stdin as {"option":"table"}, already checked against the tool's schema.
cat "notes/$(cut -d '"' -f 4).md"
