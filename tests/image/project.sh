# shellcheck shell=bash
# Tests the project in COMPOSE_FILE. The initial network namespace represents the Docker host and the internet.
set -euo pipefail
source tests/image/expect.sh
source tests/image/compose.sh

PROJECT=$(mktemp -d -p "$WORK")
SELLER_ADDRESS=198.51.100.9
node_modules=$(realpath tests/interop/sdk/node_modules)

# Starts the official SDK's seller behind TLS, with a self-signed certificate that only sentinel trusts.
start_seller() {
  ip link set lo up
  ip address add $SELLER_ADDRESS/32 dev lo
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 1 -subj /CN=seller.test \
    -addext subjectAltName=DNS:seller.test -addext basicConstraints=critical,CA:FALSE \
    -keyout "$PROJECT/seller.key" -out "$PROJECT/seller.pem" 2>/dev/null
  chmod 644 "$PROJECT/seller.pem"
  node tests/interop/sdk/seller.mjs >"$PROJECT/seller.log" 2>&1 &
  wait_until grep -qx '[0-9]\+' "$PROJECT/seller.log"
  seller_port=$(head -n 1 "$PROJECT/seller.log")
  node tests/image/tls-front.mjs $SELLER_ADDRESS "$seller_port" "$PROJECT/seller.pem" "$PROJECT/seller.key" >"$PROJECT/front.log" 2>&1 &
  wait_until grep -q listening "$PROJECT/front.log"
}

# Usage: set_connect_command ADDRESS PORT
# Sets the array connect_command to a command that opens a TCP connection and sends nothing.
set_connect_command() {
  connect_command=(bash -c "exec 3<>/dev/tcp/$1/$2")
}

# Makes five purchases with the official SDK's buyer, and prints their sorted outcomes.
make_five_purchases() {
  run_in_service agent --volume "$PWD/tests/interop/sdk:/agent/sdk:ro" --volume "$node_modules:$node_modules:ro" -- \
    node /agent/sdk/buyer.mjs https://seller.test/exact 5 5 |
    jq -r '[.results[] | if .status == 200 then "paid" else (.body | fromjson? | .code) // .body end] | sort | join(" ")'
}

fetch_text() {
  node -e 'fetch(process.argv[1]).then((response) => response.text()).then(console.log)' "$1"
}

# Starts this machine's PostgreSQL instead of the official image, in that container's network namespace.
start_ledger() {
  ledger_address=$(awk '$2 == "ledger" { print $1 }' "$PROJECT"/*.hosts)
  echo "host all all all scram-sha-256" >"$PROJECT/pg_hba.conf"
  chmod a+rX "$WORK" "$PROJECT" "$PROJECT/pg_hba.conf"
  nsenter --net=/run/netns/ledger scripts/postgres-server "$(mktemp -d -p "$PROJECT")" "$ledger_address" 5432 --fsync=off \
    "--hba-file=$PROJECT/pg_hba.conf" >"$PROJECT/ledger.log" 2>&1 &
  wait_until grep -q 'ready to accept' "$PROJECT/ledger.log"
}

read_image_commands
start_seller
test_settings=(
  --env "SENTINEL__NETWORK__HOSTS={ 'seller.test' = '$SELLER_ADDRESS' }" --env SENTINEL__NETWORK__EXTRA_ROOTS=/seller.pem
  --env SENTINEL__PAYMENTS__TRUSTED_DOMAINS=seller.test --env SENTINEL__AGENTS__AGENT__MAX_DAILY=0.03
  --volume "$PROJECT/seller.pem:/seller.pem:ro"
)
create_project
private_endpoints=("$SELLER_ADDRESS:443" "$(query_service sentinel .environment.SENTINEL_ADMIN)")
if [[ $(query_service ledger .image) != null ]]; then
  start_ledger
  private_endpoints+=("$ledger_address:5432")
fi
run_in_service sentinel "${test_settings[@]}" -- "${start_command[@]}" >"$PROJECT/sentinel.log" 2>&1 &
# The container's mount points exist once it has written output.
wait_until test -s "$PROJECT/sentinel.log"
expect_output "the proxy passes its health check" 'is running. exit=0$' wait_until run_in_service sentinel -- "${health_command[@]}"
expect_output "the proxy is ready for payments" 'is ready. exit=0$' wait_until run_in_service sentinel -- "${health_command[@]}" --ready
expect_output "the proxy runs as 65532, with no capabilities" $'Uid:(\t65532){4}.*CapEff:\t0{16}' \
  cat "/proc/$(grep -lx sentinel /proc/[0-9]*/comm | cut -d/ -f3)/status"

expect_output "the official buyer is stopped at its budget" '^(agent_budget_exceeded ){2}paid paid paid exit=0$' make_five_purchases
expect_output "the seller received exactly the budget" '"signed_total_atomic":30000,' fetch_text "http://127.0.0.1:$seller_port/report"
expect_output "the ledger reports the same total" '"today_usd": "0.03"' run_in_service sentinel -- sentinel spend --json
if [[ -v ledger_address ]]; then
  expect_output "the payments are stored in PostgreSQL" '^3 exit=0$' nsenter --net=/run/netns/sentinel \
    psql -XAt "postgres://sentinel:sentinel@$ledger_address/sentinel" -c 'SELECT count(*) FROM payments'
fi

expect_output "the agent is given a certificate and two shims" \
  '^./.bundle-made-from ./ca-bundle.pem ./node/proxy.cjs ./python/sitecustomize.py exit=0$' \
  run_in_service agent -- bash -c 'cd /sentinel && find . -type f | LC_ALL=C sort | xargs && ! grep -q "PRIVATE KEY" ca-bundle.pem'

admin_endpoint=${private_endpoints[1]}
for endpoint in "${private_endpoints[@]}"; do
  set_connect_command "${endpoint%:*}" "${endpoint#*:}"
  expect_output "$endpoint is reachable from sentinel" 'exit=0$' nsenter --net=/run/netns/sentinel "${connect_command[@]}"
  expect_output "the agent has no route to $endpoint" 'Network is unreachable.* exit=1$' run_in_service agent -- "${connect_command[@]}"
done
set_connect_command sentinel "${admin_endpoint#*:}"
expect_output "the admin port is closed on the agent's network" 'Connection refused' run_in_service agent -- "${connect_command[@]}"
expect_output "the admin port is unreachable through the proxy" 'admin_port|private_address' \
  run_in_service agent -- bash -c "$(declare -f fetch_text); fetch_text http://$admin_endpoint/healthz"
expect_output "the agent has no capability to add a route" $'CapBnd:\t0{16}' \
  run_in_service agent -- cat /proc/self/status
