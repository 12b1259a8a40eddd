# shellcheck shell=bash
# Batches of edits, MEMORY.md, and the commands that call a model.

record chat 'Change the app' --provider openai --model gpt-4o --test-cmd 'sh tests/check.sh'
record_file conversation .sentinel/chat/conversations/*.json
record chat 'Say something' --provider openai --model gpt-4o

echo obsolete >obsolete.txt
batch='{"request": "Edit", "summary": "Three edits", "agent": {"id": "bot", "model": "test"}, "actions": [
  {"path": "docs/new.txt", "operation": "CREATE", "description": "Create", "content": "created\n"},
  {"path": "src/app.txt", "operation": "MODIFY", "description": "Modify", "content": "newer\n", "intent": "MUTATE"},
  {"path": "obsolete.txt", "operation": "DELETE", "description": "Delete"},
  {"path": "tests/check.sh", "operation": "READ", "description": "Read"}]}'
record 'swd validate' --stdin <<<"$batch"
record 'swd validate' --stdin <<<'[{"path": "../outside", "operation": "CREATE", "description": "x", "content": ""}]'
record 'swd apply' --stdin <<<'[{"path": ".env", "operation": "CREATE", "description": "x", "content": "x"}]'
record 'swd apply' --stdin --allow-risky --dry-run <<<"$batch"
record 'swd apply' --stdin --allow-risky --check 'test -f missing.txt' <<<"$batch"
record 'swd apply' --stdin --allow-risky --check 'sh tests/check.sh' <<<"$batch"
record 'swd list'
record 'swd show'
record 'swd verify'
record verify
echo drifted >src/app.txt
record 'swd undo' --dry-run
echo reappeared >obsolete.txt
rm docs/new.txt
mkdir docs/new.txt
record 'swd verify'
record 'swd undo' --dry-run
record verify
record verify --accept
echo newer >src/app.txt
rm -r obsolete.txt docs/new.txt
echo created >docs/new.txt
record 'swd undo' --yes

sentinel memory set format CSV
record 'memory search' app
for index in {1..25}; do
  echo "| 2020-01-01 00:00:00 | chat: turn $index | ✅ verified |"
done >"$HOME/rows"
printf '\n| Timestamp | Action | Verified Result |\n|---|---|---|\n%s\n' "$(<"$HOME/rows")" >>MEMORY.md
record dream --force --dry-run
record dream --force
model=(--provider openai --model gpt-4o)
record chat 'Fail the tests' "${model[@]}" --test-cmd false --max-test-retries 0
record chat 'Exceed the budget' "${model[@]}" --max-turns 1
record chat 'Get no reply' "${model[@]}"
for command in status summary report; do record "$command"; done
