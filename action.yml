name: sentinel
description: Scans for secrets and unsafe instructions, and runs every check of the plan again. It needs Rust 1.100 and no keys.
branding:
  icon: shield
  color: blue

inputs:
  path:
    description: The project's directory
    default: .
  fail-on:
    description: "The minimum severity that fails the scan: critical, high, medium, low or none"
    default: high
  sarif:
    description: A file to write SARIF to
    default: ""
  rules:
    description: A file of additional rules, in gitleaks's format
    default: ""
  plan:
    description: "`required` fails when no plan is active, `auto` passes in that case, and `skip` only scans"
    default: auto

runs:
  using: composite
  steps:
    - name: Build sentinel
      id: build
      shell: bash
      # Build in the action's directory, so that the project's toolchain file and Cargo settings do not apply.
      run: |
        cd "$GITHUB_ACTION_PATH"
        cargo build --release --locked --bin sentinel --target-dir "$RUNNER_TEMP/sentinel"

    - name: Scan
      shell: bash
      env:
        PROJECT: ${{ inputs.path }}
        FAIL_ON: ${{ inputs.fail-on }}
        SARIF: ${{ inputs.sarif }}
        RULES: ${{ inputs.rules }}
      run: |
        options=("--fail-on=$FAIL_ON")
        if [[ -n $SARIF ]]; then options+=(--sarif "--out=$SARIF"); fi
        if [[ -n $RULES ]]; then options+=("--rules=$RULES"); fi
        "$RUNNER_TEMP/sentinel/release/sentinel" scan "${options[@]}" -- "$PROJECT"

    - name: Verify the plan
      if: ${{ !cancelled() && steps.build.outcome == 'success' }}
      shell: bash
      env:
        PROJECT: ${{ inputs.path }}
        PLAN: ${{ inputs.plan }}
      run: |
        sentinel=("$RUNNER_TEMP/sentinel/release/sentinel" "--project=$PROJECT")
        case $PLAN in
          required) ;;
          skip) exit 0 ;;
          auto)
            plans=$("${sentinel[@]}" plan list --json)
            if [[ $plans != *'"active": true'* ]]; then echo "No plan is active." && exit 0; fi
            ;;
          *) echo "error: the input plan must be required, auto or skip" >&2 && exit 2 ;;
        esac
        "${sentinel[@]}" plan verify --all
