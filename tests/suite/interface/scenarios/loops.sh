# shellcheck shell=bash
# Outcome loops and fan-outs. The sandbox needs namespaces, so they run with --no-isolate.

echo '*.tmp' >.gitignore
check='sh tests/check.sh'
# The options that every outcome in this scenario shares.
terms=(--success 'The check passes' --verify "$check" --allowed-paths src --frozen-paths tests)

record 'outcome start' 'Do nothing' --name idle "${terms[@]}" --agent 'cat >/dev/null' --max-iterations 1
record 'outcome run' --no-isolate
record 'outcome start' 'Edit by hand' --name manual "${terms[@]}"
record 'outcome check'
record 'outcome start' 'Edit the tests' --name breach "${terms[@]}" --supersede 'A new approach'
echo '# edited' >>tests/check.sh
echo outside >outside.txt
touch .git/hooks/pre-commit conftest.py
record 'outcome check'
record 'outcome check' breach --audit
git checkout -q tests
rm outside.txt .git/hooks/pre-commit conftest.py
sentinel outcome start 'Fail repeatedly' --name escalated "${terms[@]}" --escalate-after 1
record 'outcome check'
record 'outcome status' manual
sentinel outcome start 'Edit the log' --name tampered "${terms[@]}" --agent ': >.sentinel/log.jsonl'
record 'outcome run' --no-isolate
sentinel outcome start 'Give up' --name stopped "${terms[@]}"
record 'outcome stop' --reason 'Not needed'
record 'outcome start' 'Change the app' --name app "${terms[@]}" --agent 'echo new >src/app.txt' \
  --max-cost 2 --escalate-after 2 --metric 'echo 5' --metric-floor 1
record status
record 'outcome run' --no-isolate
record 'outcome status' app
record 'outcome results' app
for path in .sentinel/scope/*.json; do record_file scope "$path"; done

commit_all
record 'fanout run' 'Add files' --name files --verify "$check" --budget 1 --allowed-paths src --frozen-paths tests \
  --no-isolate --tasks '[
    {"name": "passing", "agent": "echo a >src/a.txt", "goal": "Add a file", "budget": 2},
    {"name": "conflicting", "agent": "echo b >src/a.txt"},
    {"name": "failing", "agent": "echo broken >src/app.txt; touch src/ignored.tmp"},
    {"name": "breaching", "agent": "echo b >tests/b.txt"}]'
record 'fanout status'
record 'fanout results'
record status
record 'fanout merge'
record 'fanout results'
record 'fanout clean'
record 'fanout clean' --discard-ignored
for command in summary report harness prompt; do record "$command"; done
