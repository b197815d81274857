# An MCP server on stdio that takes one call at a time, and exits unless it is greeted first.

tools='hang slow pid broken unlock ask ask_anew ask_late draw'

next_line() {
  read -r line || exit
  id=${line#*\"id\":}
  id=${id%%[,\}]*}
}

result() { printf '{"jsonrpc":"2.0","id":%s,"result":{%s}}\n' "$id" "$1"; }

greet() {
  greeted=1
  about='"protocolVersion":"2025-06-18","serverInfo":{"name":"test","version":"1"}'
  result "$about"',"capabilities":{"tools":{"listChanged":true}},"instructions":"Amounts are in cents."'
}

list() {
  list=
  for tool in $tools; do list=$list',{"name":"'$tool'","inputSchema":{"type":"object"}}'; done
  result '"tools":['"${list#,}"']'
}

ask() {
  form='{"message":"'$1'","requestedSchema":{"type":"object","properties":{}}}'
  echo '{"jsonrpc":"2.0","id":"q","method":"elicitation/create","params":'"$form"'}'
  call_id=$id
  while next_line && [ "$id" != '"q"' ]; do
    case $line in *tools/list*) list ;; *tools/call*) result '"content":[]' ;; esac
  done
  id=$call_id
  case $line in
    *accept*) said=accepted ;;
    *decline*) said=declined ;;
    *) said=unasked; : >unasked ;;
  esac
}

call() {
  said=$$
  case $line in
    *'"hang"'*) sleep 600 ;;
    *'"slow"'*) sleep 0.4 ;;
    *'"broken"'*) said=$(printf 'a\\ud83d b\377') ;;
    *'"draw"'*) result '"content":[{"type":"image","mimeType":"image/png","data":"iVBORw0KGgo="}]'; return ;;
    *'"unlock"'*) tools="$tools extra" ;;
    *'"ask"'*) ask 'Sure?' ;;
    *'"ask_anew"'*) ask "Sure, $$?" ;;
    *'"ask_late"'*) : >waiting; until [ -e go-on ]; do sleep 0.05; done; ask 'Sure?' ;;
  esac
  result '"content":[{"type":"text","text":"'"$said"'"}]'
}

while next_line; do
  case $line in
    *'"initialize"'*) greet ;;
    *tools/list*) list ;;
    *tools/call*) call ;;
    *) [ -n "$greeted" ] || exit 1 ;;
  esac
done
