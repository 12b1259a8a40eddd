# An agent whose only egress route is sentinel. Requires Docker Engine 28 or later. See docs/deployment.md.
#
#   printf 'AGENT_TOKEN=%s\nADMIN_TOKEN=%s\n' "$(openssl rand -hex 24)" "$(openssl rand -hex 24)" >.env
#   AGENT_IMAGE=my-agent docker compose up --build
name: sentinel

services:
  sentinel:
    build: ..
    environment:
      SENTINEL_POLICY: /etc/sentinel/sentinel.toml
      SENTINEL__AGENTS__AGENT__TOKEN: ${AGENT_TOKEN:?put a token for the agent in .env}
      SENTINEL_SET_ADMIN_TOKEN: ${ADMIN_TOKEN:?put a token for yourself in .env}
      # The admin port listens only on the outside network, to which the agent has no route.
      SENTINEL_ADMIN: ${OUTSIDE_NET:-172.28.84}.2:4317
      # Passed through from the host's environment if it is set.
      SENTINEL__ALERTS__WEBHOOK:
    networks:
      inside:
      outside:
        ipv4_address: ${OUTSIDE_NET:-172.28.84}.2
    ports:
      - 127.0.0.1:4317:4317
    volumes:
      # Mount the directory, because a bind-mounted file is not updated when an editor replaces it by renaming.
      - ./policy:/etc/sentinel:ro
      - home:/var/lib/sentinel
      - public:/var/lib/sentinel/public
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    # On shutdown, the proxy drains requests for up to 25 seconds and then waits up to 12 for the ledger.
    stop_grace_period: 40s
    restart: unless-stopped

  agent:
    image: ${AGENT_IMAGE:?name your agent's image}
    depends_on:
      sentinel:
        condition: service_healthy
    environment:
      HTTPS_PROXY: &proxy http://agent:${AGENT_TOKEN}@sentinel:8402
      HTTP_PROXY: *proxy
      https_proxy: *proxy
      http_proxy: *proxy
    env_file: agent.env
    networks: [inside]
    volumes:
      # The CA bundle and two shims. The CA key and the ledger are in the `home` volume.
      - { type: volume, source: public, target: /sentinel, read_only: true, volume: { nocopy: true } }
    # Without NET_ADMIN and NET_RAW, the agent cannot add a route.
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]

networks:
  inside:
    internal: true
    enable_ipv6: false
    driver_opts:
      # `internal` alone leaves the host reachable at the bridge's address.
      com.docker.network.bridge.gateway_mode_ipv4: isolated
  outside:
    ipam:
      config:
        - subnet: ${OUTSIDE_NET:-172.28.84}.0/24

volumes:
  home:
  public:
