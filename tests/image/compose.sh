# shellcheck shell=bash
# Emulates a Docker engine: creates the networks, volumes and containers that `docker-compose config` describes.
source tests/image/images.sh

declare -A containers

# Usage: query_service NAME JQ_FILTER
# Prints the result of JQ_FILTER on the configuration of the service NAME.
query_service() {
  jq -r --arg name "$1" ".services[\$name] | $2" "$PROJECT/project.json"
}

# Resolves the Compose files, and creates a network namespace for each service, the containers and the networks.
create_project() {
  local name
  AGENT_IMAGE=tools AGENT_TOKEN=$(openssl rand -hex 24) ADMIN_TOKEN=$(openssl rand -hex 24) LEDGER_PASSWORD=sentinel \
    env -u SENTINEL__ALERTS__WEBHOOK docker-compose --env-file /dev/null config --format json >"$PROJECT/project.json"
  mkdir -p /run/netns
  mount -t tmpfs none /run/netns
  echo 1 >/proc/sys/net/ipv4/ip_forward
  for name in $(jq -r '.services | keys[]' "$PROJECT/project.json"); do
    ip netns add "$name"
    ip -n "$name" link set lo up
  done
  for name in sentinel agent; do
    containers[$name]=$(buildah from --pull-never "$(query_service "$name" '.image // "sentinel"')")
    fill_volumes "$name"
  done
  local network_index=0
  for name in $(jq -r '.networks | keys[]' "$PROJECT/project.json"); do
    create_network "$name" $((++network_index))
  done
}

# Usage: create_network NAME INDEX
# Creates a bridge and connects its services.
# As in Docker, the host has an address on the bridge unless the network is isolated, and is the default gateway
# unless the network is internal.
create_network() {
  local network=$1
  local network_index=$2
  local host_number=10
  local name
  local address
  local subnet
  local internal
  local mode
  read -r subnet internal mode < <(jq -r ".networks.$network | [.ipam.config[0].subnet // \"10.84.$network_index.0/24\",
    .internal // false, .driver_opts[\"com.docker.network.bridge.gateway_mode_ipv4\"] // \"nat\"] | @tsv" "$PROJECT/project.json")
  ip link add "$network" up type bridge
  [[ $mode == isolated ]] || ip address add "${subnet%.*}.1/24" dev "$network"
  for name in $(jq -r ".services | to_entries[] | select(.value.networks | has(\"$network\")) | .key" "$PROJECT/project.json"); do
    address=$(query_service "$name" ".networks.$network.ipv4_address // \"${subnet%.*}.$host_number\"")
    ((++host_number))
    ip link add "$name$network_index" up master "$network" type veth peer name "eth$network_index" netns "$name"
    ip -n "$name" address add "$address/24" dev "eth$network_index"
    ip -n "$name" link set "eth$network_index" up
    [[ $internal == true ]] || ip -n "$name" route replace default via "${subnet%.*}.1"
    echo "$address $name" >>"$PROJECT/$network.hosts"
  done
}

# Usage: fill_volumes SERVICE
# Initializes each volume as Docker does: with a copy of the image's directory, including its owner.
fill_volumes() {
  local source
  local target
  mkdir -p "$PROJECT/volumes"
  while read -r source target; do
    cp -a "$(buildah mount "${containers[$1]}")$target" "$PROJECT/volumes/$source"
  done < <(query_service "$1" '.volumes[] | select(.type == "volume" and (.volume.nocopy | not)) | "\(.source) \(.target)"')
}

# Usage: run_in_service NAME RUN_OPTION... -- COMMAND...
# Runs COMMAND in the container of the service NAME, with its environment, capabilities, volumes and networks.
run_in_service() {
  local name=$1
  local options=()
  local network
  shift
  mapfile -t options < <(query_service "$name" "
    (.environment | to_entries[] | select(.value) | \"--env=\(.key)=\(.value)\"),
    (.cap_drop[]? | \"--cap-drop=\(.)\"),
    (.volumes[] | (if .type == \"volume\" then \"$PROJECT/volumes/\" else \"\" end) as \$directory
      | \"--volume=\(\$directory)\(.source):\(.target):\(if .read_only then \"ro\" else \"rw\" end)\")")
  for network in $(query_service "$name" '.networks | keys[]'); do cat "$PROJECT/$network.hosts"; done >"$PROJECT/hosts-of-$name"
  options+=(--no-hosts --volume "$PROJECT/hosts-of-$name:/etc/hosts:ro")
  while [[ $1 != -- ]]; do
    options+=("$1")
    shift
  done
  shift
  if [[ $name == agent ]]; then
    options+=("${tool_mounts[@]}")
    # buildah resolves the program on PATH before it mounts /usr.
    set -- /usr/bin/env "$@"
  fi
  nsenter "--net=/run/netns/$name" "${buildah[@]}" run "${options[@]}" "${containers[$name]}" -- "$@"
}
