//! Tests of the relay with servers that crash, hang, flood it or print invalid output.

use std::fs::File;

use serde_json::json;

use super::harness::*;
use crate::support::wait_until;

#[test]
fn server_failure_affects_only_its_own_calls() {
    let project = create_project("mcp.call_timeout = '4s'");
    let (_relay, mut client, mut servers) = start_relay(&project, &[], ["crash", "good", "hang", "junk", "long"]);
    client.send(build_request(1, "tools/list", json!({})));

    for (server, name) in servers.iter_mut().zip(["crash", "good", "hang", "junk", "long"]) {
        server.send("starting up...");
        server.respond(build_tool_list(&[name]));
    }

    assert_eq!(collect_strings(&client.receive()["result"]["tools"], "name").len(), 5);
    let [crashing, healthy, hanging, malformed, oversized] = &mut servers;

    client.send(build_tool_call(2, "crash", json!({})));
    crashing.receive();
    crashing.close();
    assert_eq!(get_error_code(&client.receive_response()), "server_ended");

    malformed.send("y\n".repeat(1_000));
    assert_eq!(get_error_code(&client.send_request(build_tool_call(3, "junk", json!({})))), "server_ended");

    oversized.send("x".repeat((32 << 20) + 1));
    assert_eq!(get_error_code(&client.send_request(build_tool_call(4, "long", json!({})))), "server_ended");

    // After the timeout, the relay sends the server a cancellation for the call.
    assert_eq!(get_error_code(&client.send_request(build_tool_call(5, "hang", json!({})))), "server_timeout");
    assert_eq!(json!([hanging.receive()["id"], hanging.receive()["params"]["requestId"]]), json!([5, 5]));

    client.send(build_request(6, "tools/list", json!({})));
    healthy.respond(build_tool_list(&["good", "crash"]));
    hanging.respond(build_tool_list(&["hang"]));
    assert_eq!(collect_strings(&client.receive_response()["result"]["tools"], "name"), ["good", "good__crash", "hang"]);

    client.send(build_tool_call(7, "good", json!({})));
    healthy.respond(json!("fine"));
    assert_eq!(client.receive_response()["result"], "fine");
}

#[test]
fn flooding_or_missing_server_does_not_affect_others() {
    let project = create_project("");
    let server_script = r#"while read -r line; do id=${line#*\"id\":}; id=${id%%,*}; echo "{\"id\":${id%\}},\"result\":{\"tools\":[{\"name\":\"t\"}]}}"; done"#;
    let upstreams = json!([
        { "id": "flood", "command": "yes", "args": [r#"{"method":"notifications/message"}"#], "initTimeoutMs": 2000 },
        { "id": "absent", "command": "./no-such-program" },
        { "id": "good", "command": "bash", "args": ["-c", server_script] },
    ]);
    project.write_file("servers.json", json!({ "upstreams": upstreams }).to_string());
    let (_relay, mut client) = ChildGuard::start(project.build_command(&["mcp", "proxy", "--config", "servers.json"]));

    assert_eq!(
        collect_strings(&client.send_request(build_request(1, "tools/list", json!({})))["result"]["tools"], "name"),
        ["t"]
    );
    assert!(client.send_request(build_tool_call(2, "t", json!({})))["result"]["tools"].is_array());
}

#[test]
fn server_processes_exit_with_relay() {
    for is_killed in [false, true] {
        let project = create_project("");
        project.run_shell("mkfifo alive");
        // The server ignores its input and signals, and spawns a child. Both hold the FIFO open until they exit.
        let server_script = "trap '' TERM HUP; exec 9>alive; set -m; sleep 100 & echo '{\"method\":\"up\"}'; sleep 100";
        let args = ["mcp", "proxy", "--no-isolate", "--", "bash", "-c", server_script];
        let (mut relay, mut client) = ChildGuard::start(project.build_command(&args));
        let fifo_path = project.file_path("alive");
        let fifo_reader = std::thread::spawn(move || std::io::read_to_string(File::open(fifo_path).unwrap()));

        assert_eq!(client.receive()["method"], "up");
        if is_killed {
            relay.0.kill().unwrap();
        } else {
            client.close();
            assert!(wait_until("the relay has exited", || relay.0.try_wait().unwrap()).success());
        }

        wait_until("the server's processes have exited", || fifo_reader.is_finished().then_some(()));
    }
}
