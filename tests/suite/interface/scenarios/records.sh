# shellcheck shell=bash
# Research, maps, designs, reviews, lineage, workspaces, notes and lessons.

export_admin_token
check='test -f src/app.txt'

record 'research start' 'Which parser?' --name parser
record 'research source' Manual --url https://docs.example/csv --note Official --credibility high
record 'research claim' 'It streams' --source S1 --evidence 'Section 2' --confidence low
record 'research question' 'Does it read UTF-16?'
record 'research conclude' 'Use it'
record 'research show'
record 'research list'

# In a map, `fog` is an open question that has no ticket yet, and a `grilling` ticket needs a person's answer.
record 'map create' 'CSV export' --name export --fog 'Large files' --parent research:parser
record 'map fog' Encodings
record 'map scope-out' Encodings --reason 'UTF-8 only' --from-fog F2
record 'map ticket' 'Does it stream?' --type task --question 'Row by row?' --from-fog F1 --verify "$check"
record 'map ticket' 'Which delimiter?' --type grilling --blocked-by T1
record 'map ticket' 'Which library?' --type research
record 'map claim' T1 --by bot
record 'map show'
record status
record 'map release' T1
sentinel map claim T1
record 'map verify' T1
record 'map resolve' T1 --answer 'Yes, row by row' --gist Yes --fog Compression --scope-out Excel
sentinel map claim T2
record 'map resolve' T2 --answer Comma --human-input 'Use a comma'
sentinel map claim T3
record 'map resolve' T3 --answer 'Not needed' --out-of-scope
sentinel map scope-out Compression --reason Later --from-fog F3
record 'map promote' --plan export --steps '[{"title": "Write it", "verify_command": "test -d src"}]'
record 'map show'
record 'map list'
sentinel map create Import --name import
record 'map ticket' 'How does it look?' --type prototype

tradeoffs=(--call-sites b --locality c --migration-cost d --deletion-cost e --reversal-evidence f)
record 'design create' Writer --problem 'Rows must be written' --name writer --parent map:export
record 'design alternative' Streaming --interface stream "${tradeoffs[@]}" --select
record 'design alternative' Buffered --interface buffer "${tradeoffs[@]}"
record 'design approve' --note Agreed
record 'design show'
record 'design list'

risk='{"failure_mode": "Quotes are lost", "path": "src/app.txt", "line": 1, "likelihood": "low", "impact": "high",
  "check": "test -d src"}'
record 'review blast-radius' --name impact --status pass --path src/app.txt --parent plan:export \
  --safety-fact 'Old files load' --merge-command "$check" --risk "$risk" --cleared "$risk"
record 'review prove' impact
record 'review prove' impact --mode runtime --command 'test -d tests'
record 'review create' --name quality --status warn --path src --interface-depth a --locality b --seam-count c \
  --deletion-cost d --invalid-state-exclusion e --test-validity f --finding 'src/app.txt:1: Too short'
record 'review show' quality
echo new >src/app.txt
record 'review show' impact
record 'review list'

record 'lineage attach' plan export --parent design:writer
record 'lineage status' plan export
sentinel plan add-step Document
record 'lineage status' review impact

record 'memory set' format 'CSV with a header' --category decision
record 'memory set' obsolete value --category discovery
record 'memory get'
record 'memory search' CSV
record 'memory clear' obsolete
record 'lesson add' 'Quote commas' 'A name may contain one' --tags csv
record 'lesson add' 'Test first' 'It finds defects' --global
record 'lesson list'
for command in status summary report harness prompt; do record "$command"; done

git init -q library
echo '{"repositories": [{"id": "library", "path": "library", "primary": true, "allowed_paths": ["src"]}],
  "task_isolation": "worktree", "frozen_paths": ["tests"], "authorization": {"commit": true, "push": false}}' \
  >.sentinel/workspace.json
record 'workspace show'
