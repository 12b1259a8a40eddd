# Stores the ledger in PostgreSQL, on a network that the agent is not connected to. See docs/ledger.md.
#
#   printf 'LEDGER_PASSWORD=%s\n' "$(openssl rand -hex 24)" >>.env
#   AGENT_IMAGE=my-agent docker compose -f compose.yaml -f compose.postgres.yaml up --build
services:
  sentinel:
    depends_on:
      ledger:
        condition: service_healthy
    environment:
      # TLS is disabled because only these two containers are on the network. Across machines, omit sslmode.
      SENTINEL__LEDGER__URL: postgres://sentinel:${LEDGER_PASSWORD}@ledger/sentinel?sslmode=disable
    networks:
      books:

  ledger:
    image: postgres:17
    environment:
      POSTGRES_USER: sentinel
      POSTGRES_PASSWORD: ${LEDGER_PASSWORD:?put a password for the ledger in .env}
    healthcheck:
      # Check over TCP, because the temporary server that initializes the database does not listen on TCP.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=sentinel]
      interval: 2s
      retries: 30
    networks: [books]
    volumes:
      - ledger:/var/lib/postgresql/data
    restart: unless-stopped

networks:
  books:
    internal: true

volumes:
  ledger:
