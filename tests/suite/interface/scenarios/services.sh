# shellcheck shell=bash
# The catalog, and the clients of a Bazaar and an artifact service. SERVICE_URL is a mock of both.

export SENTINEL_BAZAAR_URL=$SERVICE_URL SENTINEL__NETWORK__ALLOW_PRIVATE=127.0.0.1
echo '{"services": [{"name": "Acme", "category": "web_search", "domain": "acme.example", "priceUSDC": 0.005,
  "endpoint": "/search", "network": "base", "mimeType": "application/json", "description": "Searches"}]}' >services.json
record 'routescore import' services.json
record 'routescore search-bazaar' --query search
record 'routescore sync-bazaar'
record 'routescore categories'
record 'routescore list'
record 'routescore recommend' --category search --max-price 0.02
record 'routescore route' --category search
record 'routescore fallback' --category search --simulate-fail primary
record 'routescore explain' acme.example --amount 0.01
record check-payment --domain acme.example --amount 0.01 --route-score 100
record check-payment --domain api.venice.ai --amount 0.10 --daily-spent 1
record 'routescore remove' acme.example
record 'routescore remove' --bazaar

record 'artifact probe' --service-url "$SERVICE_URL"
record 'artifact inspect' src/app.txt --service-url "$SERVICE_URL"
record 'artifact clean' src/app.txt --output clean.txt --confirm-authorized --service-url "$SERVICE_URL"
