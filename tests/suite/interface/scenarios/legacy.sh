# shellcheck shell=bash
# Opens the project that sentinel 0.1.0 wrote, whose notes are then migrated from the log into MEMORY.md.

fixture=$(dirname "${BASH_SOURCE[0]}")/../../../fixtures/0.1.0
cp -R "$fixture/state" .sentinel
chmod -R u+w .sentinel
record 'memory get'
