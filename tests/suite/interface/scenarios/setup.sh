# shellcheck shell=bash
# Setting up a home, and the commands that need no history.

export SENTINEL_HOME=$HOME/new
record commands
record demo
record init
echo '{"payments": {"x402": {"maxPerRequestUSDC": 0.01}}, "unknownKey": 1}' >"$HOME/mythos.json"
record init --from "$HOME/mythos.json" --force
record init --rules --skills --hook
export_admin_token
record 'policy check'
echo 'payments.max_daily = 0.1' >"$HOME/warning.toml"
record 'policy check' "$HOME/warning.toml"
record env
# The results of these checks depend on the machine, so only their types are recorded.
report=$(PATH=/nonexistent "$BINARY" --json doctor) || true
write_record json 'sentinel doctor' "$(sed -E 's/("status": ?)"[a-z]+"/\1"any status"/g' <<<"$report")"
# The summary of a run is the last line of its standard error.
summary=$("$BINARY" --json run --no-isolate --budget 1 --model-budget 1 -- true 2>&1 | tail -n 1)
write_record json 'sentinel run' "$summary"
record 'ca rotate'
record 'hook uninstall'
record 'hook install'
record_file .claude/settings.json .claude/settings.json

record 'wallet import' --unencrypted <<<"$TEST_KEY"
record 'wallet new' --solana
SENTINEL__WALLET__KEY_ENV=TEST_KEY SENTINEL__WALLET__SOLANA_KEY_FILE=solana-keypair.json record 'wallet address'

record route 'Fix the failing test until it passes' --failure-count 2
record classify 'Redesign the security architecture' --failure-count 2
for profile in utility max; do record classify 'Fix a typo' --model-profile "$profile"; done
record loop-fit 'Fix the failing tests until cargo test passes'
record loop-fit 'Deploy something nice to production'

record 'skills new' money
record 'skills list'
record 'skills show' money
record 'skills check'
