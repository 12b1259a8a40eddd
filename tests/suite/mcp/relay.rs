//! Tests of the MCP protocol through a relay with one server and with several.

use serde_json::json;

use super::harness::*;
use crate::support::binary::CommandOutput;

#[test]
fn relays_single_server_messages_byte_for_byte() {
    let project = create_project("");
    let (_relay, mut client, [mut server]) = start_relay(&project, &[], ["a"]);

    for (is_from_client, line) in [
        (
            true,
            r#"{"id":"x", "method":"tools/list","params":{"cursor":"2","_meta":{"progressToken":1,"k":1.10}},"new":[]}"#,
        ),
        (false, r#"{"method":"notifications/progress","params":{"progressToken":1,"progress":1e0}}"#),
        (false, r#"{"id":"x","method":"sampling/createMessage","params":{"text":"\u00e9"}}"#),
        (true, r#"{"result":{"big":123456789012345678901234567890},"id":"x"}"#),
        (false, r#"{"id":"x","result":{"tools":[],"nextCursor":"3","_meta":{"half":"\ud800"}},"other":0}"#),
        (true, r#"{"id":2,"method":"vendor/thing"}"#),
        (true, r#"{"method":"notifications/cancelled","params":{"requestId":2}}"#),
    ] {
        let (sender, receiver) = if is_from_client { (&mut client, &server) } else { (&mut server, &client) };
        sender.send(line);
        assert_eq!(receiver.receive_line(), line);
    }

    // The response to the cancelled request is dropped, and a batch gets a single batched response.
    server.send(json!({ "id": 2, "result": {} }));
    client.send(json!([build_request(3, "ping", json!({})), 7, build_request(4, "ping", json!({}))]));
    assert_eq!(json!([server.respond(json!({}))["id"], server.respond(json!({}))["id"]]), json!([3, 4]));

    let batch = client.receive();
    assert_eq!(json!([batch[0]["id"], batch[1]["error"]["code"], batch[2]["id"]]), json!([3, -32600, 4]));
}

#[test]
fn multiplexes_several_servers() {
    let project = create_project("");
    let (_relay, mut client, [mut server_a, mut server_b]) = start_relay(&project, &[], ["a", "b"]);
    client.send(build_initialize_request());
    server_a.respond(json!({ "protocolVersion": "2025-06-18", "capabilities": { "tools": {}, "resources": {} } }));
    server_b.respond(
        json!({ "protocolVersion": "2025-06-18", "capabilities": { "tools": {}, "resources": {}, "prompts": {} } }),
    );

    assert!(client.receive()["result"]["capabilities"]["prompts"].is_object());

    // Pages are merged, colliding names are prefixed, and unknown fields are preserved.
    client.send(build_request(1, "tools/list", json!({})));
    server_a.respond(json!({ "tools": [{ "name": "read", "odd": 1 }], "nextCursor": "more" }));
    assert_eq!(server_a.respond(build_tool_list(&["only"]))["params"]["cursor"], "more");

    server_b.respond(build_tool_list(&["read", "a__read"]));
    let listed_tools = client.receive()["result"]["tools"].clone();
    assert_eq!(collect_strings(&listed_tools, "name"), vec!["a__read", "only", "b__read", "b__a__read"]);
    assert_eq!(listed_tools[0]["odd"], json!(1));

    // Both servers send a request with the same ID, and one forges a response to the other's call.
    client.send(build_tool_call(2, "b__read", json!({})));
    assert_eq!(server_b.receive(), build_tool_call(2, "read", json!({})));

    server_a.send(json!({ "id": 2, "result": "forged" }));
    for (server, result) in [(&mut server_a, "first"), (&mut server_b, "second")] {
        server.send(build_request(1, "roots/list", json!({})));
        client.respond(json!(result));
        assert_eq!(server.receive(), json!({ "jsonrpc": "2.0", "id": 1, "result": result }));
    }

    server_b.send(json!({ "id": 2, "result": "true" }));
    assert_eq!(client.receive()["result"], "true");

    // Only the server with the prompts capability is queried, and its prompts are listed on demand.
    client.send(build_request(3, "completion/complete", json!({ "ref": { "type": "ref/prompt", "name": "p" } })));
    server_b.respond(json!({ "prompts": [{ "name": "p" }] }));
    assert_eq!(server_b.respond(json!({}))["method"], "completion/complete");
    assert_eq!(client.receive()["id"], 3);

    // Resource URIs that collide are prefixed with the server ID.
    client.send(build_request(4, "resources/list", json!({})));
    for server in [&mut server_a, &mut server_b] {
        server.respond(json!({ "resources": [{ "uri": "note://1" }] }));
    }

    assert_eq!(collect_strings(&client.receive()["result"]["resources"], "uri"), ["mcp-a+note://1", "mcp-b+note://1"]);
    client.send(build_request(5, "resources/subscribe", json!({ "uri": "mcp-b+note://1" })));
    assert_eq!(server_b.respond(json!({}))["params"]["uri"], "note://1");
    assert_eq!(client.receive()["id"], 5);

    server_b.send(json!({ "method": "notifications/resources/updated", "params": { "uri": "note://1" } }));
    assert_eq!(client.receive()["params"]["uri"], "mcp-b+note://1");

    // Requests are routed by URI template and by task ID.
    client.send(build_request(6, "resources/templates/list", json!({})));
    server_a.respond(json!({ "resourceTemplates": [] }));
    server_b.respond(json!({ "resourceTemplates": [{ "uriTemplate": "row://{id}" }] }));
    assert_eq!(client.receive()["id"], 6);

    client.send(build_request(7, "resources/read", json!({ "uri": "row://9" })));
    assert_eq!(server_b.respond(json!({ "task": { "taskId": "t" } }))["params"]["uri"], "row://9");
    assert_eq!(client.receive()["id"], 7);

    client.send(build_request(8, "tasks/get", json!({ "taskId": "t" })));
    assert_eq!(server_b.respond(json!({}))["id"], 8);
    assert_eq!(client.receive()["id"], 8);

    // An unknown tool causes the lists to be refreshed before the call fails.
    client.send(build_tool_call(9, "absent", json!({})));
    for server in [&mut server_a, &mut server_b] {
        server.respond(build_tool_list(&[]));
    }

    assert_eq!(client.receive()["error"]["code"], -32602);
}

#[test]
fn server_environment_has_proxy_and_configured_variables_but_no_secrets() {
    let project = create_project("agents.worker.token_env = 'WORKER_TOKEN'");
    let env = json!({ "OWN": "${PLAIN}", "STOLEN": "${WORKER_TOKEN}", "HTTPS_PROXY": "", "SENTINEL_RUN": "" });
    let server = json!({ "id": "a", "command": "bash", "args": ["-c", "env >seen; read"], "cwd": "inner", "env": env });
    project.write_file("servers.json", json!({ "mcpProxy": { "upstreams": [server] } }).to_string());
    project.write_file("inner/seen", "");
    let mut command = project.build_command(&["mcp", "proxy", "--agent", "worker", "--config", "servers.json"]);
    command.envs([("WORKER_TOKEN", "hidden-one"), ("SENTINEL_ADMIN_TOKEN", "hidden-two"), ("PLAIN", "shared")]);
    let (_relay, mut client) = ChildGuard::start(command);

    assert_eq!(client.send_request(build_initialize_request())["error"]["data"]["code"], "server_ended");
    let environment = project.read_file("inner/seen");
    assert!(environment.contains("OWN=shared\n"));
    assert!(environment.contains("HTTPS_PROXY=http://worker:"));
    assert!(!environment.contains("hidden-"));
}

#[test]
fn loads_servers_from_policy_and_exposes_builtin_tools() {
    let project = create_project(
        "[mcp]\nexpose_sentinel_tools = true\ndefault_action = 'block'\n[[mcp.upstreams]]\nid = 'gone'\ncommand = 'false'",
    );
    for command_prefix in [&[][..], &RUN_PREFIX] {
        let (_relay, mut client) =
            ChildGuard::start(project.build_command(&[command_prefix, &["mcp", "proxy"]].concat()));
        assert_eq!(client.send_request(build_initialize_request())["result"]["serverInfo"]["name"], "sentinel");
        client.send(json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }));
        assert_eq!(
            client.send_request(build_tool_call(1, "sentinel_check_command", json!({ "command": "ls" })))["result"]["isError"],
            false
        );
    }
    assert_eq!(project.run_json(&["mcp", "proxy", "--list"])[0]["id"], "gone");
}

#[test]
fn reports_invalid_configuration() {
    let project = create_project("");
    project.write_file("twice.json", r#"{"upstreams":[{"id":"a","command":"x"},{"id":"A","command":"y"}]}"#);
    project.write_file("broken.json", "{\n\"upstreams\": 1}");

    for (args, expected_error) in [
        (&[][..], "there is no server"),
        (&["--config", "absent.json"], "cannot read absent.json"),
        (&["--config", "twice.json"], "two servers have the id A"),
        (&["--config", "broken.json"], "broken.json: upstreams, line 2"),
    ] {
        let CommandOutput { stderr, .. } = project.run(&[&["mcp", "proxy"], args].concat()).assert_exit_code(1);
        assert!(stderr.contains(expected_error), "{stderr}");
    }
}
