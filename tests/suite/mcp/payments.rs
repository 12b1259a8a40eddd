//! Tests of payments to a stdio server, admitted by the relay itself or by an enclosing `sentinel run`.

use base64::prelude::*;
use serde_json::{Value, json};

use super::harness::*;
use crate::{
    captures::load_captures,
    support::{project::TestProject, wait_until, x402::*},
};

fn build_paid_call(id: u64, city: &str, cents: u64) -> Value {
    set_json_pointer(
        build_tool_call(id, "weather", json!({ "city": city })),
        "/params/_meta",
        json!({ "x402/payment": sign_offer(&build_offer(cents * ATOMIC_UNITS_PER_CENT)) }),
    )
}

fn build_receipt_result() -> Value {
    json!({ "content": [], "_meta": { "x402/payment-response": { "success": true, "transaction": "0xabc", "amount": "1" } } })
}

/// Calls `test` with a standalone relay, and again with a relay inside `sentinel run`. Its arguments are the project,
/// the client, the server and whether the relay is inside `sentinel run`.
fn for_each_relay_mode(policy: &str, test: impl Fn(&TestProject, &mut LineChannel, &mut LineChannel, bool)) {
    for command_prefix in [&[][..], &RUN_PREFIX] {
        let project = create_project(policy);
        let (_relay, mut client, [mut server]) = start_relay(&project, command_prefix, ["api_exa_ai"]);
        test(&project, &mut client, &mut server, !command_prefix.is_empty());
    }
}

#[test]
fn persists_payment_before_forwarding_and_enforces_budget() {
    for_each_relay_mode("payments.max_daily = 0.02", |project, client, server, is_inside_run| {
        for (id, expected_spend) in [(1, "0.01"), (2, "0.02")] {
            let request = build_paid_call(id, "Oslo", 1);
            client.send(&request);
            assert_eq!(server.receive(), request);
            assert_eq!(project.home.get_daily_spend(), expected_spend);
            server.send(json!({ "id": id, "result": build_receipt_result() }));
            assert_eq!(client.receive()["result"], build_receipt_result());
        }
        assert_eq!(get_error_code(&client.send_request(build_paid_call(3, "Oslo", 1))), "daily_budget_exceeded");
        assert_nothing_forwarded(client, server);

        // Inside a run, the receipt is reported by the agent and is therefore not trusted.
        let payment = &project.home.wait_for_payments()[0];
        let expected_state = if is_inside_run { "unknown" } else { "settled" };
        assert_eq!(
            json!([payment["state"], payment["delivery"], payment["path"]]),
            json!([expected_state, "delivered", "/weather"])
        );
        let score = project.home.run_json(&["routescore", "explain", payment["host"].as_str().unwrap()]).to_string();
        assert_eq!(score.contains("\"paid_calls\":2"), !is_inside_run, "{score}");
    });
}

#[test]
fn counts_mpp_credential() {
    let header = load_captures().into_iter().find(|capture| capture.name == "mpp-evm-charge").unwrap().payment();
    let json = BASE64_URL_SAFE_NO_PAD.decode(header.strip_prefix("Payment ").unwrap()).unwrap();
    let meta = json!({ "org.paymentauth/credential": serde_json::from_slice::<Value>(&json).unwrap() });

    for_each_relay_mode("", |project, client, server, _| {
        client.send(set_json_pointer(build_tool_call(1, "weather", json!({})), "/params/_meta", meta.clone()));
        assert_eq!(server.receive()["params"]["_meta"], meta);
        assert_eq!(project.home.get_daily_spend(), "0.01");
    });
}

#[test]
fn retry_resends_original_authorization() {
    for_each_relay_mode("", |project, client, server, _| {
        let original_call = build_paid_call(1, "Oslo", 1);
        client.send(&original_call);
        server.receive();
        client.send(json!({ "method": "notifications/cancelled", "params": { "requestId": 1 } }));
        server.receive();
        client.send(build_paid_call(2, "Oslo", 1));
        assert_eq!(server.respond(json!({ "isError": true }))["params"], original_call["params"]);
        client.receive();
        client.send(build_paid_call(3, "Oslo", 1));
        let refusal =
            json!({ "isError": true, "structuredContent": build_challenge(&[build_offer(ATOMIC_UNITS_PER_CENT)]) });
        assert_eq!(server.respond(refusal)["params"], original_call["params"]);
        client.receive();
        assert_eq!(get_error_code(&client.send_request(build_paid_call(4, "Oslo", 1))), "payment_unresolved");
        assert_eq!(project.home.get_daily_spend(), "0.01");
    });
}

#[test]
fn does_not_forward_malformed_or_overpriced_payment() {
    for_each_relay_mode("", |project, client, server, _| {
        client.send(build_tool_call(1, "weather", json!({})));
        server.respond(
            json!({ "isError": true, "structuredContent": build_challenge(&[build_offer(ATOMIC_UNITS_PER_CENT)]) }),
        );
        client.receive();
        assert_eq!(get_error_code(&client.send_request(build_paid_call(2, "Oslo", 2))), "above_quote");
        let two_protocols =
            set_json_pointer(build_paid_call(3, "Oslo", 1), "/params/_meta/org.paymentauth~1credential", 1)
                .to_string()
                .replace("~1", "/");
        let duplicate_meta = build_paid_call(3, "Oslo", 1).to_string().replace("\"_meta\":", "\"_meta\":{},\"_meta\":");
        for line in [two_protocols, duplicate_meta] {
            client.send(line);
            assert_eq!(get_error_code(&client.receive()), "payment_ambiguous");
        }
        let empty_credential = set_json_pointer(
            build_tool_call(4, "weather", json!({})),
            "/params/_meta",
            json!({ "org.paymentauth/credential": {} }),
        );
        assert_eq!(get_error_code(&client.send_request(empty_credential)), "payment_malformed");
        client.send(set_json_pointer(
            set_json_pointer(build_paid_call(5, "Oslo", 1), "/id", Value::Null),
            "/method",
            "notifications/pay",
        ));
        assert_nothing_forwarded(client, server);
        assert_eq!(project.home.get_daily_spend(), "0.00");
    });
}

#[test]
fn trust_applies_only_to_approved_server_command() {
    for_each_relay_mode("", |project, client, server, _| {
        let refusal = client.send_request(build_paid_call(1, "Oslo", 10));
        assert_eq!(get_error_code(&refusal), "unknown_trial_exceeded");
        project.home.run_as_admin(&[
            "approve",
            refusal["result"]["structuredContent"]["approval_id"].as_str().unwrap(),
            "--trust",
        ]);
        client.send(build_paid_call(2, "Oslo", 10));
        server.receive();

        // A server crash does not refund the payment.
        server.close();
        assert_eq!(get_error_code(&client.receive()), "server_ended");
        assert_eq!(get_error_code(&client.send_request(build_paid_call(3, "Rome", 10))), "server_ended");
        wait_until("the payment is undelivered", || {
            (project.home.wait_for_payments()[0]["delivery"] == "undelivered").then_some(())
        });
        assert_eq!(project.home.get_daily_spend(), "0.10");

        project.write_file("other.json", json!({ "mcpServers": { "api_exa_ai": { "command": "cat" } } }).to_string());
        let (_other_relay, mut client) =
            ChildGuard::start(project.build_command(&["mcp", "proxy", "--config", "other.json"]));
        assert_eq!(get_error_code(&client.send_request(build_paid_call(1, "Rome", 10))), "unknown_trial_exceeded");
    });
}

#[test]
fn control_socket_rejects_real_hosts_and_never_refunds() {
    let project = create_project("");
    // In the control protocol, `stall` is the paid MCP server and tool, and `replied` reports the server's response.
    let build_admit_request = |server: &str| {
        let payment = sign_offer(&build_offer(ATOMIC_UNITS_PER_CENT)).to_string();
        json!({ "admit": { "stall": { "server": server }, "is_mpp": false, "payment": payment, "purchase": format!("0x{:064}", 0) } })
    };
    let bridge_script = r#"address=${SENTINEL_RUN#*@}; exec 3<>"/dev/tcp/${address%:*}/${address#*:}"
                  while read -r line; do echo "{\"token\":\"${SENTINEL_RUN%@*}\",\"request\":$line}" >&3; read -r line <&3; echo "$line"; done"#;
    let (mut run_process, mut socket) =
        ChildGuard::start(project.build_command(&["run", "--no-isolate", "--", "bash", "-c", bridge_script]));

    assert!(socket.send_request(build_admit_request("api.exa.ai"))["Err"].is_string());
    assert!(socket.send_request(json!("settle"))["Err"].is_string());
    assert_eq!(socket.send_request(build_admit_request("a.mcp.invalid")), json!({ "Ok": { "Ok": null } }));

    let failure_report = json!({ "replied": { "failed": true, "wants_payment": false, "sent": false, "amount": "0" } });
    assert_eq!(socket.send_request(failure_report), json!({ "Ok": null }));

    socket.close();
    run_process.0.wait().unwrap();
    assert_eq!(project.home.get_daily_spend(), "0.01");
    assert_eq!(project.home.wait_for_payments()[0]["state"], json!("unknown"));
}

#[test]
fn stalled_payments_do_not_block_other_servers() {
    let project = create_project("mode = 'monitor'");
    let (_relay, mut client, [mut stalled_server, mut healthy_server]) =
        start_relay(&project, &[], ["hung", "healthy"]);
    client.send(build_request(0, "tools/list", json!({})));
    stalled_server.respond(build_tool_list(&["weather"]));
    healthy_server.respond(build_tool_list(&["news"]));
    client.receive_response();

    for id in 1..=64 {
        client.send(build_paid_call(id, &format!("City {id}"), 1));
        assert_eq!(stalled_server.receive()["id"], id);
    }

    client.send(set_json_pointer(build_paid_call(65, "Oslo", 1), "/params/name", "news"));
    healthy_server.respond(build_receipt_result());
    assert_eq!(client.receive_response()["id"], 65);
}
