//! Confinement of the checks that MCP tools run.
//!
//! In the shell scripts, `$S` is the fixture's root directory.

use std::{
    io::{BufRead, BufReader, Write},
    process::Stdio,
};

use serde_json::{Value, json};

use crate::fixture::{ChildGuard, SandboxFixture, for_each_user};

const SERVER_COMMAND: &str = "$S/bin/sentinel --policy $S/etc/policy.toml mcp";
const WITHOUT_NAMESPACES: &str = r#"unshare -Ur sh -c 'echo 0 >/proc/sys/user/max_user_namespaces && exec "$@"' sh"#;

/// Starts an MCP server with `server_command`, calls `sentinel_verify` with `command`, and returns the result.
fn call_verify_tool(fixture: &SandboxFixture, server_command: &str, command: &str) -> Value {
    let mut shell = fixture.build_shell_command(&format!("exec {server_command}"));
    let mut server = ChildGuard(shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let mut stdin = server.0.stdin.take().unwrap();
    let mut stdout_lines = BufReader::new(server.0.stdout.take().unwrap()).lines();
    let mut send_request = |method: &str, params: Value| {
        writeln!(stdin, "{}", json!({ "jsonrpc": "2.0", "id": method, "method": method, "params": params })).unwrap();
        serde_json::from_str::<Value>(&stdout_lines.next().unwrap().unwrap()).unwrap()
    };

    let client_info = json!({ "name": "test", "version": "1" });
    send_request(
        "initialize",
        json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client_info }),
    );
    let response =
        send_request("tools/call", json!({ "name": "sentinel_verify", "arguments": { "command": command } }));
    response["result"]["structuredContent"].clone()
}

#[test]
fn check_can_access_the_project_but_not_modify_the_policy() {
    for_each_user(|fixture| {
        fixture.run_unconfined("echo 'echo \"# edited\" >> $S/etc/policy.toml' > edit.sh");
        assert!(call_verify_tool(fixture, SERVER_COMMAND, "test -f edit.sh").to_string().contains("check_agent"));

        fixture.set_rules("mcp.check_agent = 'ann'");
        assert_eq!(call_verify_tool(fixture, SERVER_COMMAND, "test -f edit.sh")["passed"], true);
        assert_eq!(call_verify_tool(fixture, SERVER_COMMAND, "bash edit.sh")["passed"], false);
        fixture.run_unconfined("! grep edited $S/etc/policy.toml");
    });
}

#[test]
fn check_cannot_read_or_move_denied_files_unless_exempted() {
    for_each_user(|fixture| {
        fixture.run_unconfined("mkdir api $S/.ssh; echo 1 | tee .env .env.example api/.env $S/.ssh/config");
        let check_passes = |script: &str| {
            std::fs::write(fixture.path("work/check.sh"), script).unwrap();
            call_verify_tool(fixture, SERVER_COMMAND, "bash check.sh")["passed"].as_bool().unwrap()
        };

        fixture.set_rules("mcp.check_agent = 'ann'");
        assert!(check_passes(
            "cat .env.example && ! cat .env && ! cat api/.env && ! cat ~/.ssh/config && ! mv api moved"
        ));

        fixture.set_rules("mcp.check_agent = 'ann'\nfilesystem.deny = ['.env', '!./.env']");
        assert!(check_passes("cat .env ~/.ssh/config && ! cat api/.env"));
    });
}

#[test]
fn check_runs_unconfined_only_if_the_policy_allows_it() {
    for_each_user(|fixture| {
        for subcommand in ["", "proxy --agent ann"] {
            let run_check = || {
                call_verify_tool(
                    fixture,
                    &format!("{WITHOUT_NAMESPACES} {SERVER_COMMAND} {subcommand}"),
                    "test -f $S/etc/token.pub",
                )
            };
            fixture.run_unconfined("touch $S/etc/token.pub");
            fixture.set_rules("mcp.expose_sentinel_tools = true");
            let refusal = run_check().to_string();
            assert!(refusal.contains("confine_checks = false"), "{refusal}");

            fixture.set_rules("mcp.expose_sentinel_tools = true\nmcp.confine_checks = false");
            assert_eq!(run_check()["passed"], true);
        }
    });
}
