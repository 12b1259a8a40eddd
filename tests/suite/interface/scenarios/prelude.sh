# shellcheck shell=bash
# Sourced before each scenario. recorder.rs sets BINARY, HOME, PATH, RECORDS and SENTINEL_HOME.

set -euo pipefail
umask 022
mkdir -p "$HOME"
: >"$RECORDS"

export GIT_CONFIG_NOSYSTEM=1 SENTINEL_ADMIN=off
# A command that falls back to a default URL reaches a closed loopback port, not the internet.
export {SENTINEL_BAZAAR,ANTHROPIC_BASE,DEEPSEEK_BASE}_URL=http://127.0.0.1:1
export OPENAI_BASE_URL=${OPENAI_BASE_URL:-http://127.0.0.1:1}
# The throwaway private key 1, and its address.
export TEST_KEY=0x0000000000000000000000000000000000000000000000000000000000000001
export TEST_SIGNER=0x7E5F4552091A69125d5DfCb7b8C2659029395Bdf

# Usage: write_record json|line LABEL TEXT
write_record() { printf '%s\37%s\37%s\36' "$@" >>"$RECORDS"; }

# Usage: record 'COMMAND [SUBCOMMAND]' [ARGUMENT...]
# Runs the command with --json, and records its exit status and the shape of its output. Sets OUTPUT.
record() {
  local words status=0
  read -ra words <<<"$1"
  OUTPUT=$("$BINARY" --json "${words[@]}" "${@:2}") || status=$?
  if [[ -z $OUTPUT ]]; then
    echo "sentinel $* printed nothing, and exited with status $status" >&2
    return 1
  fi
  write_record line "sentinel $1" "exit $status"
  write_record json "sentinel $1" "$OUTPUT"
}

# Usage: record_error 'COMMAND [SUBCOMMAND]' [ARGUMENT...]
# Runs a command that must fail, and records its exit status and the shape of its standard error.
record_error() {
  local words error status=0
  read -ra words <<<"$1"
  error=$("$BINARY" --json "${words[@]}" "${@:2}" 2>&1 >/dev/null) || status=$?
  write_record line "error $1" "exit $status"
  write_record json "error $1" "$error"
}

# Usage: record_file LABEL PATH
record_file() {
  local content
  content=$(cat "$2")
  write_record json "file $1" "$content"
}

# Usage: record_hook LABEL EVENT_JSON
record_hook() {
  record hook <<<"$2"
  write_record json "hook $1" "$OUTPUT"
}

# Prints the first string value of the key $1 in OUTPUT.
get_field() { [[ $OUTPUT =~ \"$1\":\ ?\"([^\"]*)\" ]] && echo "${BASH_REMATCH[1]}"; }

# Runs a command whose output is not recorded.
sentinel() { "$BINARY" "$@" >/dev/null; }

# Exports the admin token, which replaces confirmation on a terminal.
export_admin_token() {
  [[ -f $SENTINEL_HOME/admin.token ]] || sentinel --home "$HOME/token" init
  [[ -f $SENTINEL_HOME/admin.token ]] || cp -p "$HOME/token/admin.token" "$SENTINEL_HOME"
  SENTINEL_ADMIN_TOKEN=$(<"$SENTINEL_HOME/admin.token")
  export SENTINEL_ADMIN_TOKEN
}

commit_all() { git add -A && git commit -q --allow-empty -m change; }
