# shellcheck shell=bash
# Applies one batch that sets each kind of field in the undo journal.

echo obsolete >obsolete.txt
chmod 644 obsolete.txt src/app.txt
sentinel swd apply --stdin --allow-risky <<<'{
  "request": "request", "summary": "summary", "agent": {"id": "agent", "model": "model"}, "actions": [
  {"path": "docs/new.txt", "operation": "CREATE", "description": "create", "content": "created\n"},
  {"path": "src/app.txt", "operation": "MODIFY", "description": "modify", "content": "new\n"},
  {"path": "obsolete.txt", "operation": "DELETE", "description": "delete"}]}'
