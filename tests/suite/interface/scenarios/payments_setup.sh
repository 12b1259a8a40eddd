# shellcheck shell=bash
# Stores a mandate, a catalog entry, a plan and a campaign before the proxy starts.

terms=(--cap 5 --max-per-request 0.10 --domains mandated.test --agent bot)
record 'mandate create' "${terms[@]}"
SENTINEL_MANDATE_KEY=$TEST_KEY record 'mandate create' "${terms[@]}" --out "$HOME/mandate.json"
record_file mandate "$HOME/mandate.json"

echo '{"services": [{"name": "Seller", "category": "web_search", "endpoint": "'"$SELLER_URL"'", "priceUSDC": 0.01}]}' \
  >"$HOME/services.json"
sentinel routescore import "$HOME/services.json"

sentinel plan create 'Change the app' --name app --steps '[{"title": "Edit", "verify_command": "test -d src"}]'
sentinel plan verify 1
sentinel step 1 completed Edited
sentinel plan add-step Document --depends-on 1
sentinel campaign start 'Check the files' --name files --task src --verify 'test -d {task}'
