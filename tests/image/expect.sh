# shellcheck shell=bash
# Assertion and polling functions for the image tests.

# Usage: expect_output DESCRIPTION PATTERN COMMAND...
# Exits the script unless PATTERN matches the output of COMMAND with " exit=CODE" appended.
expect_output() {
  local description=$1
  local pattern=$2
  local output
  local exit_code=0
  output=$("${@:3}" 2>&1) || exit_code=$?
  if [[ ! "$output exit=$exit_code" =~ $pattern ]]; then
    printf 'FAILED  %s\nexpected %s in:\n%s exit=%s\n' "$description" "$pattern" "$output" "$exit_code"
    tail -n 20 "${PROJECT:-$WORK}"/*.log
    exit 1
  fi
  echo "ok      $description"
}

# Usage: wait_until COMMAND...
# Retries COMMAND for up to 60 seconds until it succeeds, then runs it once more with its output visible.
wait_until() {
  local deadline=$((SECONDS + 60))
  until "$@" >/dev/null 2>&1 || ((SECONDS > deadline)); do sleep 0.2; done
  "$@"
}
