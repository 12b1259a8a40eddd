# shellcheck shell=bash
# The commands that read or change a ledger with payments in it.
# payments.rs sets APPROVAL_IDS, NODE_RULE and PAYMENT_HEADER.

export_admin_token
export SENTINEL_{ATTEST,DIRECTORY,MANDATE}_KEY="$TEST_KEY" SENTINEL__DIRECTORY__SIGNERS="$TEST_SIGNER"
read -ra approval_ids <<<"${APPROVAL_IDS:?}"

record approve "${approval_ids[3]}" --up-to 1 --for 1h
record approvals
record deny "${approval_ids[3]}"
record approve "${approval_ids[4]}" --trust
record pause
record check-payment --domain seller.test --amount 0.01 --agent bot
record resume
for host in seller.test trial.test mandated.test; do
  for amount in 0.01 0.10; do record check-payment --domain "$host" --amount "$amount" --agent bot; done
done
record test-alert

echo '{"domain": "elsewhere.test", "amountUSDC": 0.01, "success": true, "transaction": "0xabc", "network": "base",
  "payer": "'"$TEST_SIGNER"'"}' >"$HOME/receipts.json"
record 'x402-receipt ingest' --file "$HOME/receipts.json"
record 'x402-receipt list'
record 'x402-receipt summary'

record spend
record stats
record payments
record 'payments list' --refused
for id in 1 2 4 8; do record 'payments show' "$id"; done
record 'payments decode' "$PAYMENT_HEADER"
for flag in --all --refused; do
  csv=$("$BINARY" payments list "$flag" --csv)
  write_record line "csv payments list $flag" "${csv%%$'\n'*}"
done
echo 'payments.max_daily = 0.02' >"$HOME/proposed.toml"
record 'policy replay' "$HOME/proposed.toml"
record 'payments release' 2 --reason Refunded
policy=$(<"$SENTINEL_HOME/sentinel.toml")
echo "$NODE_RULE$policy" >"$SENTINEL_HOME/sentinel.toml"
record reconcile
record 'payments list'
record 'routescore explain' seller.test

record 'mandate create' --cap 1 --domains '*' --agent bot --categories web_search --payees "$TEST_SIGNER" --network base
mandate_id=$(get_field id)
record 'mandate verify' "$mandate_id"
record 'mandate revoke' "$mandate_id"
record 'mandate list'
SENTINEL__PAYMENTS__MANDATE_SIGNERS=$TEST_SIGNER SENTINEL_HOME=$HOME/other record 'mandate add' "$HOME/mandate.json"

record 'directory build' --out "$HOME/site" --min-payments 1 --include-private
record_file directory "$HOME/site/directory.json"
record 'directory verify' "$HOME/site/directory.json" --signer "$TEST_SIGNER"
record 'directory import' "$HOME/site/directory.json"

sentinel snapshot
sentinel receipt --out "$HOME/receipt.json"
record_file receipt "$HOME/receipt.json"
record attest --work-receipt "$HOME/receipt.json" --file src/app.txt --out "$HOME/bundle.json"
record_file bundle "$HOME/bundle.json"
record 'attest verify' "$HOME/bundle.json" --signer "$TEST_SIGNER" --work-receipt "$HOME/receipt.json"
record 'attest prove' "$HOME/bundle.json" --payment 1 --out "$HOME/proof.json"
record_file proof "$HOME/proof.json"
record 'attest verify' "$HOME/proof.json" --signer "$TEST_SIGNER"
record 'attest post' "$HOME/bundle.json"

for command in status summary events; do record "telemetry $command"; done
record 'ledger backup' "$HOME/backup.db"
export SENTINEL_HOME=$HOME/restored
record 'ledger restore' "$HOME/backup.db"
for command in enable disable clear; do record "telemetry $command"; done
