# shellcheck shell=bash
# An MCP server with one tool. It writes each kind of stray output that the relay logs, and exits on a tool call.

send_result() { echo '{"jsonrpc": "2.0", "id": '"$1"', "result": '"$2"'}'; }

echo 'A log line' >&2
while read -r request; do
  [[ $request =~ \"id\":\ ?([^,\}]+) ]] || continue
  id=${BASH_REMATCH[1]}
  case $request in
    *'"initialize"'*)
      send_result "$id" '{"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},'\
' "serverInfo": {"name": "files", "version": "1"}}'
      ;;
    *'"tools/list"'*)
      echo 'Not JSON'
      send_result "$id" '{"tools": [{"name": "read_file", "inputSchema": {"type": "object"}}]}'
      ;;
    *'"tools/call"'*) exit 1 ;;
    *) echo '{"jsonrpc": "2.0", "id": '"$id"', "error": {"code": -32601, "message": "Unknown method"}}' ;;
  esac
done
