# shellcheck shell=bash
# Plans, campaigns and the reports on them.

check='sh tests/check.sh && echo "1 passed in 0.01s" || { echo "1 failed in 0.01s"; exit 1; }'
slice='{"result": "A page", "files": ["src/app.txt"], "automated_checks": ["test"], "manual_checks": ["look"]}'

sentinel research start 'Which format?' --name format
record 'plan create' 'Change the app' --name app --parent research:format --steps '[
  {"title": "Prepare", "verify_command": "test -f src/app.txt", "phase": "understand"}]'
record 'plan add-step' Edit --criteria 'It says new' --phase build --vertical-slice "$slice" --depends-on 1 \
  --verify "$check" --freeze-tests --fail-first
record 'plan add-step' Document
record 'plan add-step' Announce
record step 1 in_progress
record_hook Stop '{"hook_event_name": "Stop", "cwd": "'"$PWD"'", "stop_hook_active": false}'
record_error step 1 completed Prepared
record_error 'plan verify' 2
record_error step 9 in_progress
record 'plan verify' 1
record step 1 completed Prepared
record 'plan verify' 2
record_error step 2 completed Edited
record status
record harness
echo new >src/app.txt
record 'plan verify' 2
record step 2 completed Edited
record step 3 failed 'No time'
record step 4 skipped
record 'plan show' --all
record 'plan verify' --all
record 'plan list'

# An archetype is a plan template. `rpi` stands for research, plan, implement.
for archetype in rpi design-heavy; do
  record 'plan create' 'Use a template' --name "$archetype" --archetype "$archetype"
done
for phase in product system program judge verify; do record 'plan add-step' "Phase $phase" --phase "$phase"; done

mkdir .godplans
printf '%s\n' --- 'name: Notes' progress: '  tasks_done: 0' --- '# Keep notes' '' '- [x] GP-1 Create' \
  "  - Verify: \`test -d src\`" >.godplans/PLAN.mdx
record 'plan import'
record 'plan archive'
record 'plan switch' app

record 'campaign start' 'Check the files' --name files --task src/app.txt --verify 'test -f {task}'
record 'campaign add' --task missing.txt --verify 'test -f {task}'
record 'campaign verify' 1
record 'campaign task' 1 completed Checked --lesson 'Check early'
record 'campaign learn' 'Check often'
record 'campaign next'
record 'campaign verify' --all
record 'campaign show' --all
record 'campaign list'
record_error 'campaign archive'
record 'campaign task' 2 failed Missing
record 'campaign archive'
record 'campaign switch' files

sentinel verify claim 'The team was told' 'An email'
sentinel memory set format CSV
sentinel lesson add 'Quote commas' 'A name may contain one'
echo 'new again' >src/app.txt
for path in .sentinel/manifests/*.json; do record_file manifest "$path"; done
for command in status summary report harness prompt; do record "$command"; done
