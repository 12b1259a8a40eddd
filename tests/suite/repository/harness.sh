# shellcheck shell=bash
# Sourced before each documentation block. doc_examples.rs sets BINARY, CALLS, HOME and TESTS.

# Appends a sentinel invocation to CALLS. NUL ends each argument, and the ASCII record separator ends the invocation.
record_call() { printf '%s\0' sentinel "$@" >>"$CALLS" && printf '\36' >>"$CALLS"; }

# Makes every program unavailable, so that the block only records its sentinel invocations.
set_up_parse_only() {
  # shellcheck disable=SC2123
  PATH=/nonexistent
  # shellcheck disable=SC2317,SC2329
  sentinel() { record_call "$@"; }
}

# Runs the real binary without a sandbox, which needs namespaces and is covered by tests/confined.
sentinel() {
  record_call "$@"
  case "$1 ${2-}" in
    run\ *) set -- run --no-isolate "${@:2}" ;;
    "outcome run" | "fanout run") set -- "$@" --no-isolate ;;
  esac
  "$BINARY" "$@"
}

# Creates a small git checkout and stubs of the user's tools. Later blocks of the same page reuse them.
set_up_project() {
  set -eo pipefail
  export PATH="$HOME/bin:$PATH" SENTINEL_HOME="$HOME/sentinel" SENTINEL_ADMIN=off GIT_CONFIG_NOSYSTEM=1
  [[ -d .git ]] && return
  mkdir -p "$HOME/bin" src tests
  stand_in cargo 'echo "running 1 test"; echo "test result: ok. 1 passed; 0 failed; 0 ignored; 0 measured; 0 filtered out; finished in 0.00s"'
  stand_in pytest 'echo "1 passed in 0.01s"'
  stand_in claude 'cat >/dev/null; echo "# ported" >"src/port$$.py"'
  for tool in make mypy node python curl; do stand_in "$tool" 'echo done'; done
  echo 'pub fn export() {}' >src/export.rs
  echo 'answer = 42' >src/app.py
  echo 'import app' >tests/test_app.py
  git config --global user.name Reader
  git config --global user.email reader@example.com
  git init -q -b main
  commit
}

# Usage: stand_in NAME SCRIPT
# Installs SCRIPT on the PATH as a stub of the program NAME. `given` comments in the documentation call it too.
stand_in() { printf '#!/bin/sh\n%s\n' "$2" >"$HOME/bin/$1" && chmod +x "$HOME/bin/$1"; }

# The following functions are called from the `given` comments in the documentation.

commit() { git add -A && git commit -q -m work; }

# Installs a ledger that contains payments.
with_payments() { mkdir -p "$SENTINEL_HOME" && cp "$TESTS/fixtures/0.1.0/ledger.db" "$SENTINEL_HOME"; }

# Exports the admin token, which replaces confirmation on a terminal.
as_owner() {
  "$BINARY" init >/dev/null
  SENTINEL_ADMIN_TOKEN=$(<"$SENTINEL_HOME/admin.token")
  export SENTINEL_ADMIN_TOKEN
}

# Usage: example PAGE LANGUAGE
# Prints the first LANGUAGE code block of docs/PAGE.
example() { awk -v fence="\`\`\`$2" '$0 == fence { inside = 1; next } inside && /^```$/ { exit } inside' "$TESTS/../docs/$1"; }
