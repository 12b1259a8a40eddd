//! The commands and secrets of sentinel itself, as seen from inside a confined run.
//!
//! In the shell scripts, `$S` is the fixture's root directory.

use serde_json::Value;

use crate::{
    egress::prepare_payments,
    fixture::{ChildGuard, SandboxFixture, for_each_user, run_successfully, wait_until_true},
    support::origin::MockOrigin,
};

/// Writes a policy that resolves every `.test` host to `seller`, followed by `rules`.
fn route_to_seller(fixture: &SandboxFixture, seller: &MockOrigin, rules: &str) {
    fixture.set_rules(&format!("network.hosts.test = '{}'\n{rules}", seller.address));
}

#[tokio::test(flavor = "multi_thread")]
async fn command_cannot_approve_or_resume_even_with_admin_token() {
    let seller = MockOrigin::start_seller().await;
    for_each_user(|fixture| {
        route_to_seller(fixture, &seller, "");
        let refusal: Value =
            serde_json::from_str(&fixture.run_confined("curl -s 'https://a.test/?price=100000'")).unwrap();
        let approval_id = refusal["approval_id"].as_str().unwrap();
        fixture.run_unconfined("cp $SENTINEL_HOME/admin.token leaked; $S/bin/sentinel pause");

        let sentinel = "env -i $S/bin/sentinel --home $S/link/home";
        fixture.assert_denied(&format!("{sentinel} resume --token-file leaked"));

        // The control socket of the run does not accept an approval either.
        let request = format!(r#"{{"token":null,"request":{{"approve":"{approval_id}"}}}}"#);
        let control_client = "import socket, sys; s = socket.create_connection(('127.84.2.1', 841))
s.sendall(sys.argv[1].encode() + b'\\n'); print(s.makefile().readline())";
        assert!(
            fixture
                .run_confined(&format!("python3 -c \"{control_client}\" '{request}'"))
                .contains("does not accept this request")
        );
        assert!(fixture.run_confined("$S/bin/sentinel approvals").contains("pending"));
        fixture.assert_denied(&format!("{sentinel} approve {approval_id} --token-file leaked"));
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn reports_work_in_a_run_without_creating_a_home() {
    let seller = MockOrigin::start_seller().await;
    for_each_user(|fixture| {
        route_to_seller(fixture, &seller, "agents.bob.token = 'b'");
        let pay_function = prepare_payments(fixture, 2);
        let bob_launcher = fixture.format_launcher("").replace("ann", "bob");
        run_successfully(
            fixture
                .build_shell_command(&format!("{bob_launcher} sh -c \"$1\""))
                .args(["sh", &format!("{pay_function}pay env https://bobs.test/")]),
        );

        let script = "pay env https://anns.test/; s=\"env -i HOME=$S/work $S/bin/sentinel\"
            $s spend | grep -o 'bob\\|0.02 of 5.00\\|This run.*'; $s payments | grep -o '[a-z]*.test'
            $s payments show 1 2>&1; $s payments decode $(head -1 payments) | grep -o 'amount_usd.*' | tr -s ' '
            $s check-payment --domain a.test --amount 0.02; $s env | grep -c 127.84.2.1:84[12]
            $s init 2>&1; $s proxy 2>&1; ls -A";
        let owner_only_error = "error: only the owner can do this, outside `sentinel run`";
        let expected = [
            "goods",
            "0.02 of 5.00",
            "This run: 0.01 of 0.02 USD in 1 payment.",
            "anns.test",
            "error: there is no payment 1",
            "amount_usd 0.01",
            "block: 0.02 USD to a.test would exceed this run's budget of 0.02 USD; 0.01 USD is left.",
            "11",
            owner_only_error,
            owner_only_error,
            "payments",
            "used",
        ];

        assert_eq!(
            run_successfully(&mut fixture.build_confined_command("--budget 0.02", &format!("{pay_function}{script}"))),
            expected.join("\n")
        );
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn nested_run_can_only_lower_the_budget() {
    let seller = MockOrigin::start_seller().await;
    for_each_user(|fixture| {
        route_to_seller(fixture, &seller, "");
        std::fs::write(fixture.path("work/pay.sh"), prepare_payments(fixture, 7)).unwrap();
        let script = r#"inner() { budget=$1; shift; $S/bin/sentinel run --budget $budget -- sh -c ". ./pay.sh; $*" 2>&1; }
            inner 0.02 'pay env https://a.test/; pay "env -i" https://a.test/; pay "env -i" https://a.test/' | head -4
            . ./pay.sh; pay env https://a.test/
            left=$($S/bin/sentinel run --budget 0 -- printenv HTTPS_PROXY 2>/dev/null)
            until curl -s -x $left http://a.test/ | grep -q sign_in_required; do sleep 0.02; done
            inner 100 'pay env https://a.test/; pay env https://a.test/' | head -2
            $S/bin/sentinel run --agent bob -- true 2>&1; $S/bin/sentinel run --allow-local 80 -- true 2>&1 | cut -c1-38"#;

        let expected = [
            "goods\ngoods\nrun_budget_exceeded",
            "sentinel: spent 0.02 of 0.02 USD in 2 payments; refused 1 request.",
            "goods\ngoods\nrun_budget_exceeded",
            "error: a run inside another spends as the same agent, ann",
            "error: a run inside another can only n",
        ];

        assert_eq!(run_successfully(&mut fixture.build_confined_command("--budget 0.04", script)), expected.join("\n"));
    });
}

#[test]
fn secrets_are_removed_from_the_environment() {
    for_each_user(|fixture| {
        fixture.set_rules("agents.bob.token_env = 'BOB'\nnetwork.parent_proxy_env = 'PARENT'");
        let secrets = "BOB=hunter2 PARENT=http://u:hunter2@localhost:1 SENTINEL_ADMIN_TOKEN=hunter2 \
                       https_proxy=http://u:hunter2@localhost:1 NPM_CONFIG_PROXY=hunter2 THEIRS=hunter2";
        for launcher in [fixture.format_launcher(""), fixture.format_launcher("--no-isolate")] {
            assert_eq!(fixture.run_unconfined(&format!("{secrets} {launcher} env | grep hunter2")), "THEIRS=hunter2");
        }
    });
}

#[test]
fn wrappers_restore_proxy_variables_when_only_path_is_inherited() {
    for_each_user(|fixture| {
        let script = r#"for run in 'node -p process.env.HTTPS_PROXY' "python3 -c print(__import__('os').environ['HTTPS_PROXY'])"; do
            test "$(env -i PATH="$PATH" $run)" = "$HTTPS_PROXY" || exit 1; done"#;
        for options in ["", "--no-isolate"] {
            run_successfully(&mut fixture.build_confined_command(options, script));
        }
        assert_eq!(fixture.run_unconfined("ls $SENTINEL_HOME/public"), "ca-bundle.pem\nnode\npython");
    });
}

#[test]
fn policy_edits_apply_only_while_the_file_is_protected() {
    for_each_user(|fixture| {
        let script = "budget() { $S/bin/sentinel spend --json | grep -m1 max_daily_usd | tr -dc 0-9.; echo; }
            await() { touch $1.ready; until test -e $1.done; do sleep 0.02; done; }
            await edit; budget > seen
            await rename; echo 'payments.max_daily = 999' >> $S/etc/policy.toml; budget >> seen";
        let mut run = ChildGuard(fixture.build_confined_command("", script).spawn().unwrap());
        wait_until_true("the command starts", || fixture.path("work/edit.ready").exists());

        fixture.set_rules("payments.max_per_request = 1\npayments.max_daily = 2");
        fixture.run_unconfined("touch edit.done");
        wait_until_true("the command reads the budget", || fixture.path("work/rename.ready").exists());

        // Replacing the file by a rename, as editors do, removes the mount that protects its path.
        fixture.run_unconfined("cd $S/etc; head -2 policy.toml > new; mv new policy.toml; touch $S/work/rename.done");

        assert!(run.0.wait().unwrap().success());
        assert_eq!(fixture.run_unconfined("cat seen"), "2.00\n2.00");
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn trusting_a_host_applies_to_the_run_and_keeps_the_policy_protected() {
    let seller = MockOrigin::start_seller().await;
    for_each_user(|fixture| {
        route_to_seller(fixture, &seller, "");
        let script = "curl -s 'https://a.test/?price=100000' > ask.part; mv ask.part ask; until test -e done; do sleep 0.02; done
            ! cat $S/etc/policy.toml && ! touch $HOME/.local/share/sentinel/sentinel.toml &&
            $S/bin/sentinel check-payment --domain a.test --amount 0.2";
        let mut run = ChildGuard(fixture.build_confined_command("", script).spawn().unwrap());
        wait_until_true("the approval request", || fixture.path("work/ask").exists());

        let refusal: Value = serde_json::from_str(&fixture.run_unconfined("cat ask")).unwrap();
        let approve_command =
            "$S/bin/sentinel --policy $S/etc/policy.toml approve --trust --token-file $SENTINEL_HOME/admin.token";
        fixture.run_unconfined(&format!(
            "{approve_command} {}; mkdir -p $HOME/.local/share/sentinel; touch done",
            refusal["approval_id"]
        ));

        assert!(run.0.wait().unwrap().success());
    });
}

#[test]
fn doctor_checks_each_runtime_and_reports_a_proxy_bypass() {
    for_each_user(|fixture| {
        let get_status = |report: &str, check: &str| {
            let report: Value = serde_json::from_str(report).unwrap();
            report["checks"].as_array().unwrap().iter().find(|finding| finding["check"] == check).unwrap()["status"]
                .clone()
        };

        let healthy_report = fixture.run_unconfined("$S/bin/sentinel doctor --json");
        for check in
            ["policy", "ca", "ledger", "confinement", "curl", "git", "node fetch", "node https", "python urllib"]
        {
            assert_eq!(get_status(&healthy_report, check), "ok", "{healthy_report}");
        }

        let failing_report = fixture.run_unconfined(
            "printf '#!/bin/sh\\nexec /usr/bin/curl --noproxy localhost \"$@\"' > curl; chmod +x curl
             chmod 644 $SENTINEL_HOME/ca.key; : > $SENTINEL_HOME/ledger.db
             NO_PROXY=.example.com PATH=$PWD:$PATH $S/bin/sentinel doctor --json; test $? = 2",
        );
        for (check, expected) in
            [("curl", "fail"), ("ca", "fail"), ("ledger", "fail"), ("NO_PROXY", "warn"), ("git", "ok")]
        {
            assert_eq!(get_status(&failing_report, check), expected, "{failing_report}");
        }
    });
}
