# shellcheck shell=bash
# The commands that address a running proxy, whose admin port is ADMIN_ADDRESS.

record health --admin "$ADMIN_ADDRESS"
record health --admin "$ADMIN_ADDRESS" --ready
